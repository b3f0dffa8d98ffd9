"""All that the compiler knows about processors."""
