"""The requests, context, counters and errors that every protocol uses."""
