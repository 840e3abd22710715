"""The resolution of `--value`, `--position-topic` and similar names to the fields of a log."""

import re
from collections.abc import Iterable

from ...errors import format_suggestion, format_truncated_list
from ..column_names import is_degree_name, is_position_name
from .log import ANY_INDEX, Field, Log, PositionSource

_MAX_LISTED_FIELD_COUNT = 60
_MAX_LISTED_TOPIC_COUNT = 200  # a PX4 log has about 100
# Topics whose positions are not where the robot is. `--position-topic` can still select them.
_OTHER_POSITION_PATTERN = re.compile(
    r"setpoint|goal|target|waypoint|home_?pos|initialpose|clicked|transponder"
)


def _match_topics(log: Log, name: str) -> list[str]:
    """Return the topic `name`, or else those of that name in any namespace, as each robot has its own."""
    suffix = "/" + name.lstrip("/")
    exact_matches = [key for key, topic in log.topics.items() if name in (key, topic.alias or key)]
    return exact_matches or [key for key in log.topics if f"/{key}".endswith(suffix)]


def _find_topic(log: Log, name: str) -> str:
    """Return the only topic that matches `name`, or raise `BadInput`."""
    matches = _match_topics(log, name)
    if not matches:
        suggestion = format_suggestion(name, log.topics).partition("Choose from")[0]
        raise log.create_error(
            f"there is no topic {name!r} with messages. {suggestion}The topics are: "
            f"{format_truncated_list(sorted(log.topics), _MAX_LISTED_TOPIC_COUNT)}."
        )
    if len(matches) > 1:
        raise log.create_error(f"{name!r} could be {format_truncated_list(matches)}. Name one in full.")
    if error := log.topics[matches[0]].error:
        raise log.create_error(f"the messages of {matches[0]} cannot be decoded: {error}")
    return matches[0]


def _format_fields(fields: Iterable[Field]) -> str:
    """Return `fields` as a list, with each array shown by its first element."""
    return format_truncated_list(
        [str(field).replace(ANY_INDEX, "[0]") for field in fields], _MAX_LISTED_FIELD_COUNT
    )


def find_field(log: Log, name: str) -> Field:
    """Return the field `name`, or raise `BadInput`.

    `name` is `TOPIC.FIELD`, a topic that has one value, or a field that one topic has.
    """
    topic_name, _, field_name = ("", "", name) if "" in log.topics else name.partition(".")
    if not _match_topics(log, topic_name):
        matches = [Field(key, name) for key, topic in log.topics.items() if topic.has_field(name)]
        if len(matches) > 1:
            raise log.create_error(f"{name!r} could be {_format_fields(matches)}. Name one in full.")
        if matches:
            return matches[0]
    topic_name = _find_topic(log, topic_name)
    topic = log.topics[topic_name]
    if topic.has_field(field_name):
        return Field(topic_name, field_name)
    candidates = [field for field in log.list_value_fields() if field.topic == topic_name]
    if not field_name and len(candidates) == 1 and topic.has_field(candidates[0].name):
        return candidates[0]
    fields = [Field(topic_name, other) for other in topic.fields if other.startswith(field_name)]
    listed_fields = _format_fields(fields if field_name and fields else candidates) or "none"
    raise log.create_error(f"{name!r} is not a numeric field. The candidates are: {listed_fields}.")


def infer_value_name(log: Log) -> str:
    """Return the name of the only field that could be mapped, or raise `BadInput` with the candidates."""
    candidates = log.list_value_fields()
    if len(candidates) == 1 and ANY_INDEX not in candidates[0].name:
        return str(candidates[0])
    topics = sorted({field.topic for field in candidates})
    if len(candidates) > _MAX_LISTED_FIELD_COUNT and len(topics) > 1:
        raise log.create_error(
            "specify the field to map with --value TOPIC.FIELD. --value TOPIC lists a topic's fields. "
            f"The topics are: {format_truncated_list(topics, _MAX_LISTED_TOPIC_COUNT)}."
        )
    cause = f"specify the field to map with --value. The candidates are: {_format_fields(candidates)}."
    if not candidates:
        cause = "there is no numeric field to map, besides positions and times."
    raise log.create_error(cause + _describe_undecodable_topics(log))


def _describe_undecodable_topics(log: Log) -> str:
    """Return a sentence, with a leading space, on the topics that cannot be decoded, or "" if all can."""
    names = [name for name, topic in log.topics.items() if topic.error]
    return f" These topics cannot be decoded: {format_truncated_list(names)}." if names else ""


def find_position_source(
    log: Log, value: Field, position_topic: str | None, x: str | None, y: str | None
) -> PositionSource:
    """Return the fields that locate the readings of `value`, or raise `BadInput` with the candidates.

    `x` and `y` may name fields. Conventional names, such as a rerun or a test file inherits from the
    survey, only name the columns.
    """
    if (x is None) != (y is None):
        raise log.create_error("give both --x and --y, or neither.")
    if x and y and (_is_field_name(log, x) or _is_field_name(log, y)):
        x_field, y_field = find_field(log, x), find_field(log, y)
        if x_field.topic != y_field.topic:
            raise log.create_error(f"--x {x} and --y {y} must be fields of one topic.")
        is_geographic = is_degree_name(x_field.name, 0) and is_degree_name(y_field.name, 1)
        return PositionSource(x_field.topic, (x_field.name, y_field.name), (x, y), is_geographic)
    all_sources = log.list_position_sources(value)
    sources = [source for source in all_sources if not _OTHER_POSITION_PATTERN.search(source.topic)]
    candidates = ", ".join(
        f"{source.topic} ({log.topics[source.topic].message_count:,} messages, "
        f"{'degrees' if source.is_geographic else 'local'})"
        for source in (sources or all_sources)[:_MAX_LISTED_TOPIC_COUNT]
    )
    subject = "no topic has"
    if position_topic and "" not in log.topics:
        topic = _find_topic(log, position_topic)
        sources, subject = (
            [source for source in all_sources if source.topic == topic],
            f"{topic} does not have",
        )
    if len(sources) > 1:
        raise log.create_error(
            f"several topics could give the position. Select one with --position-topic: {candidates}."
        )
    if not sources:
        raise log.create_error(
            f"{subject} the robot's GPS position or pose. Name its fields with --x TOPIC.FIELD and "
            f"--y TOPIC.FIELD{candidates and f', or give --position-topic: {candidates}'}."
            + _describe_undecodable_topics(log)
        )
    if not (x and y):
        return sources[0]
    if sources[0].is_geographic != (is_degree_name(x, 0) and is_degree_name(y, 1)):
        raise log.create_error(
            f"its positions are {' and '.join(sources[0].column_names)}, but {x!r} and {y!r} are expected."
        )
    return sources[0]._replace(column_names=(x, y))


def _is_field_name(log: Log, name: str) -> bool:
    """Return whether `--x` or `--y` `name` refers to a field, rather than to a conventional column."""
    return "." in name or not is_position_name(name) or ("" in log.topics and log.topics[""].has_field(name))
