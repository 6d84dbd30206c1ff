"""What a layout will cost, worked out from configs and sizes, and the search for the best one."""
