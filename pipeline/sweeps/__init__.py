"""`-m`: the jobs of a sweep, their launcher and their table."""
