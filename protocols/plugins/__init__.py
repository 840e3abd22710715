"""Registration, loading and validation of plug-ins."""
