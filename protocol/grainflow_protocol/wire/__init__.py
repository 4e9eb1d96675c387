"""How bytes travel: the messages, their framing and the sockets. The client, the broker and the worker all speak it."""
