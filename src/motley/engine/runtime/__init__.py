"""Starting ranks, connecting them, and ending a job when one of them hangs or fails."""
