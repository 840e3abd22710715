from types import SimpleNamespace

import numpy as np
import pytest
from log_writers import write_bag, write_netcdf, write_ulog
from pyulog import ULog

START_TIME_S = 1_715_956_200


@pytest.fixture
def write_survey(tmp_path):
    """Return a function that writes a robot's survey in a format, and returns its `path` and `value`.

    The robot moves in straight lines between fixes, and takes a reading a quarter of the way along each.
    """

    def write_robot_survey(storage, robot=0):
        rng = np.random.default_rng(robot)
        fix_times = START_TIME_S + np.arange(61.0)
        # Multiples of 4e-7 degrees, which PX4's integers hold exactly.
        fixes_e7 = 4 * rng.integers(0, 5000, (2, 61)) + [[85_000_000], [474_000_000]]
        lon, lat = (0.75 * fixes_e7[:, :-1] + 0.25 * fixes_e7[:, 1:]) / 1e7
        times, fixes = fix_times[:-1] + 0.25, fixes_e7 / 1e7
        depths = 10 + np.sin(1500 * (lon - 8.5)) + 900 * (lat - 47.4) + rng.normal(0, 0.05, 60)
        path = tmp_path / f"{storage}{robot}"
        if storage == "csv":
            path, value = path.with_suffix(".csv"), "depth"
            rows = np.column_stack([times, lon, lat, depths])
            np.savetxt(path, rows, delimiter=",", header="time,lon,lat,depth", comments="")
        elif storage.startswith("NETCDF"):
            variables = {
                "t": (
                    "record",
                    (times - START_TIME_S) / 60,
                    {"units": "Minutes Since 2024-05-17 16:30:00 +02:00"},
                ),
                "XLON": ("record", lon, {"units": "degrees_east"}),
                "XLAT": ("record", lat, {"standard_name": "latitude"}),
                "depth": ("record", depths, {"units": "m"}),
            }
            path, value = write_netcdf(path.with_suffix(".nc"), variables, storage), "depth"
        elif storage.startswith("ulog"):
            gps = {
                "timestamp": (fix_times - START_TIME_S + 20) * 1e6,
                "time_utc_usec": (fix_times * 1e6).astype("u8"),
            }
            if storage == "ulog_e7":
                gps |= {"lon": fixes_e7[0].astype("i4"), "lat": fixes_e7[1].astype("i4")}
            else:
                gps |= {"longitude_deg": fixes[0], "latitude_deg": fixes[1]}
            sonar = {"timestamp": (times - START_TIME_S + 20) * 1e6, "depth": depths}
            path, value = (
                write_ulog(path.with_suffix(".ulg"), {"sensor_gps": gps, "sonar": sonar}),
                "sonar.depth",
            )
            ULog(str(path)).write_ulog(str(path))
        else:
            topics = {
                f"/robot{robot}/fix": (
                    "sensor_msgs/msg/NavSatFix",
                    fix_times + 0.1,
                    {"header.stamp": fix_times, "longitude": fixes[0], "latitude": fixes[1]},
                ),
                f"/robot{robot}/sonar": (
                    "lake/msg/Sonar",
                    times + 0.7,
                    {"header.stamp": times, "depth": depths},
                ),
            }
            storage, _, compression = storage.partition("_")
            definitions = {"lake/msg/Sonar": "std_msgs/Header header\nfloat64 depth\nuint8 GAIN=3"}
            path = path.with_suffix(".bag") if storage == "ros1" else path
            path, value = write_bag(path, topics, storage, definitions, compression), "sonar.depth"
        return SimpleNamespace(path=path, value=value)

    return write_robot_survey
