"""Files that go to grains and come back from them, and commands that are run on those."""
