"""What the checks of `doctor` share. Each backend says which checks its sites get."""
