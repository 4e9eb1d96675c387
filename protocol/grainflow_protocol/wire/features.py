"""What this version can do that the first could not. Each peer lists its own, so that versions can be mixed."""

from __future__ import annotations

from grainflow_protocol.wire.messages import Hello, Welcome, plain_text

HEALTH = "health"  # `Prepare`, `Batch.failure_limit` and `Asset.is_stalled`
RESTART = "restart"  # `Restart` and `Kill.reason`
OUTPUT = "output"  # `Printed.records`, and what child processes write
SURROUNDINGS = "surroundings"  # `JobSpec.settings`, `JobEnvironment.variables` and `Printed.variables`
FILES = "files"  # a `Want` with a payload, and the notes of a block
RUNS = "runs"  # `AskHost` and `Status.hosts`
ENVIRONMENTS = "environments"  # `Provide`, `Provided`, `Release` and `JobSpec.isolate`
DIRECT = "direct"  # `JobSpec.id`, references, and the messages about direct links
EXPERIMENTS = "experiments"  # `Progress`, `StopGrain`, `Withdraw`, `Kept` and `Evict`

_WITHOUT = {
    HEALTH: "a worker that is broken, or slow to load a job, can fail or delay it",
    RESTART: "workers are not restarted on request or after a failed gang",
    OUTPUT: "log records lose their extra fields",
    SURROUNDINGS: "grains do not get the client's variables=, or the script's sys.argv and settings",
    FILES: "gf.File, gf.output, commands and key= do not work with it",
    RUNS: "it takes no detached runs",
    ENVIRONMENTS: "env= and isolate= do not work with it",
    DIRECT: "large items, results and files pass through the broker",
    EXPERIMENTS: "gf.keep, gf.report and vectorize='auto' do not work with it",
}
ALL = tuple(_WITHOUT)
FIRST_VERSION = "0.1.0"  # it sends neither its version nor any features


def describe_missing(peer: str, greeting: Hello | Welcome) -> str:
    """A warning about what an older peer lacks, or "" if it lacks nothing."""
    if not (effects := [effect for name, effect in _WITHOUT.items() if name not in greeting.features]):
        return ""
    version = plain_text(greeting.version or FIRST_VERSION)
    return f"{peer} runs grainflow {version}, so {', and '.join(effects)}. Install the same version everywhere"
