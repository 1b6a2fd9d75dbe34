"""What a member of a blend is given: the rows to learn, its time, and any constraints."""
