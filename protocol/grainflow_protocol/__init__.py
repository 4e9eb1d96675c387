"""What the client and the workers agree on. `wire` is the part that the broker speaks too.

Checkpoints hold pickles and fingerprints that name these modules, so each keeps its path and its top-level names,
private ones too: `arrays`, `broadcast`, `classes`, `comm`, `current`, `errors`, `failures`, `grain`, `needs`,
`payloads`, `program`, `records`, `tensors` and `values`, and `commands.command` and `files.inputs`.
"""

VERSION = "0.2.0"
