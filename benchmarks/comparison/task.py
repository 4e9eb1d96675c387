"""A task of a system that runs only programs: makes the call that is pickled in a file, and stores its result."""

import os
import pickle
import sys

if __name__ == "__main__":
    path = sys.argv[1]
    with open(path, "rb") as file:
        function, *arguments = pickle.load(file)
    with open(f"{path}.partial", "wb") as file:
        pickle.dump(function(*arguments), file, pickle.HIGHEST_PROTOCOL)
    os.rename(f"{path}.partial", f"{path}.result")
    os._exit(0)  # an orderly exit would hold the core for longer
