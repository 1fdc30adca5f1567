"""A stand-in for OpenPBS v23.06.06, checked against recordings by tests/pbs/test_standin.py."""
