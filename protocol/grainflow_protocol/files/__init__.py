"""Files that go to grains and come back from them."""
