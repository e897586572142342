"""Turn instruction text into steps: functions that act on many waves at once."""
