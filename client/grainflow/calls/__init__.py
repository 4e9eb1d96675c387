"""The client's calls, as steps that the blocking and the async client both drive. They run without the lock."""
