"""Format `lerobot`: a checkpoint of LeRobot, run by its own policy classes and processors."""
