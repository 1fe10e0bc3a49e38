"""The parts of the Lab page, in which one network trains live."""
