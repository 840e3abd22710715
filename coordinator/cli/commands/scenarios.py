from typing import Annotated

import typer

from ....scenarios.builtin_scenarios import list_builtin_scenarios
from ....scenarios.errors import BadInput, format_suggestion


def run_command(name: Annotated[str | None, typer.Argument(help="The built-in to print.")] = None) -> None:
    """List the built-in scenarios, or print one to edit.

    \b
    Examples:
      swarmsbl scenarios
      swarmsbl scenarios sinc > mine.toml
    """
    texts = {
        builtin_name: path.read_text(encoding="utf-8")
        for builtin_name, path in list_builtin_scenarios().items()
    }
    if name is None:
        for builtin_name, text in texts.items():
            print(f"{builtin_name:<15} {text.splitlines()[0].removeprefix('# ')}")
    elif name.lower() in texts:
        print(texts[name.lower()], end="")
    else:
        raise BadInput(f"There is no built-in scenario {name!r}. {format_suggestion(name, texts)}")
