"""Readers of ROS bags, PX4 logs and NetCDF files, and the join of their readings with positions."""
