"""The stored formats: functions that encode and decode bytes, and do no I/O of their own."""
