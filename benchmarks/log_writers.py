"""Writers of synthetic ROS bags, PX4 logs and NetCDF files, for the benchmark and the tests."""

import struct

import netCDF4
import numpy as np
from rosbags import rosbag1, rosbag2
from rosbags.interfaces import Nodetype
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

_ULOG_TYPES = {
    "f4": "float",
    "f8": "double",
    "i4": "int32_t",
    "u8": "uint64_t",
    "u1": "uint8_t",
    "b1": "bool",
}


def _build_default(store, node_type, detail):
    """Return the zero of the rosbags field type `node_type` and `detail`."""
    if node_type == Nodetype.NAME:
        return store.types[detail](
            *(_build_default(store, *entry) for _, entry in store.fielddefs[detail][1])
        )
    if node_type == Nodetype.BASE:
        return "" if detail[0] == "string" else 0
    element, size = detail
    return np.zeros(size, element[1][0]) if element[0] == Nodetype.BASE else []


def write_bag(path, topics, storage="mcap", definitions=None, compression=None):
    """Write the bag `path` with rosbags. `storage` is mcap, sqlite3 or ros1.

    `topics` maps a name to its type, receive times and fields by path. `header.stamp`, in seconds, defaults
    to the receive times, and `raw` replaces the messages at its keys. `definitions` has custom types' text.
    """
    is_ros1 = storage == "ros1"
    store = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_HUMBLE)
    for name, text in (definitions or {}).items():
        store.register(get_types_from_msg(text, name))
    if is_ros1:
        writer, serialize = rosbag1.Writer(path), store.serialize_ros1
    else:
        writer = rosbag2.Writer(path, version=9, storage_plugin=rosbag2.StoragePlugin[storage.upper()])
        serialize = store.serialize_cdr
    if compression:
        writer.set_compression(rosbag2.CompressionMode[compression], rosbag2.CompressionFormat.ZSTD)
    with writer:
        records = []
        for topic, (type_name, times, fields) in topics.items():
            connection = writer.add_connection(topic, type_name, typestore=store)
            message, fields = _build_default(store, Nodetype.NAME, type_name), dict(fields)
            raw_messages = fields.pop("raw", {})
            if hasattr(message, "header"):
                stamps = np.round(
                    np.broadcast_to(fields.pop("header.stamp", times), len(times)) * 1e6
                ).astype(int)
                fields |= {"header.stamp.sec": stamps // 10**6, "header.stamp.nanosec": stamps % 10**6 * 1000}
            setters = []
            for field_path, values in fields.items():
                *parents, name = field_path.split(".")
                owner = message
                for parent in parents:
                    owner = getattr(owner, parent)
                setters.append((owner, name, values))
            for index, time in enumerate(times):
                for owner, name, values in setters:
                    setattr(owner, name, values[index])
                data = raw_messages.get(index) or bytes(serialize(message, type_name))
                records.append((round(time * 1e6) * 1000, connection, data))
        for time_ns, connection, data in sorted(records, key=lambda record: record[0]):
            writer.write(connection, time_ns, data)
    return path


def encode_ulog_message(kind, payload):
    """Return a ULog message of the one-letter `kind`."""
    return struct.pack("<HB", len(payload), ord(kind)) + payload


def write_ulog(path, topics):
    """Write the ULog `path`. `topics` maps a name, or a name and an instance, to its arrays by field."""
    definitions, subscriptions, records = {}, [], []
    for message_id, (key, fields) in enumerate(topics.items()):
        name, instance = key if isinstance(key, tuple) else (key, 0)
        fields = {field: np.asarray(values) for field, values in fields.items()}
        fields["timestamp"] = fields["timestamp"].astype("u8")
        declarations = "".join(
            f"{_ULOG_TYPES[values.dtype.str[1:]]}{list(values.shape[1:]) or ''} {field};"
            for field, values in fields.items()
        )
        definitions[name] = encode_ulog_message("F", f"{name}:{declarations}".encode())
        subscriptions.append(
            encode_ulog_message("A", struct.pack("<BH", instance, message_id) + name.encode())
        )
        rows = np.empty(
            len(fields["timestamp"]),
            [(field, array.dtype, array.shape[1:]) for field, array in fields.items()],
        )
        for field, values in fields.items():
            rows[field] = values
        prefix = struct.pack("<HBH", rows.itemsize + 2, ord("D"), message_id)
        records += [prefix + row for row in rows.view(f"V{rows.itemsize}").tolist()]
    path.write_bytes(
        b"".join([b"ULog\x01\x12\x35\x01" + bytes(8), *definitions.values(), *subscriptions, *records])
    )
    return path


def write_netcdf(path, variables, file_format="NETCDF4"):
    """Write the NetCDF file `path`. `variables` maps a name to its dimensions, raw values and attributes."""
    with netCDF4.Dataset(path, "w", format=file_format) as dataset:
        for name, (dimensions, values, attributes) in variables.items():
            values, attributes = np.asarray(values), dict(attributes)
            for dimension, size in zip(dimensions.split(), values.shape, strict=True):
                if dimension not in dataset.dimensions:
                    dataset.createDimension(dimension, None if dimension == "record" else size)
            variable = dataset.createVariable(
                name,
                str if values.dtype.kind == "U" else values.dtype,
                dimensions.split(),
                fill_value=attributes.pop("_FillValue", None),
            )
            variable[...] = values
            variable.setncatts(attributes)
    return path
