"""Grid → plan → tiles → Dataset. Nothing here knows a method by name."""
