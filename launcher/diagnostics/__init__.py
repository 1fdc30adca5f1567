"""The parts of `doctor` that all backends share. Each backend chooses the checks for its sites."""
