"""Every bound on sizes and counts. `docs/failures.md` states the ones that users can meet."""

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

# Links
CHUNK_BYTES = 1 * MIB  # only a whole frame counts as a sign of life, so each must arrive quickly
INLINE_PART_BYTES = 32 * KIB  # a smaller part travels in the header's frame
FRAME_BYTES = 8 * MIB
LINK_WINDOW_BYTES = 8 * MIB
PAYLOAD_BYTES = 16 * GIB
PAYLOAD_PARTS = 500_000
TRANSFERS_PER_LINK = 4096

# Direct links between clients and workers
DIRECT_BYTES = 256 * KIB  # a larger payload takes one
DIRECT_LINKS = 128  # of one client
DIRECT_PATIENCE_S = 0.25  # how long a payload waits for one to be made
DIRECT_SILENCE_S = 2.0
DIRECT_IDLE_S = 30.0

# Items
BLOCK_BYTES = 64 * KIB
PULL_BYTES = 16 * MIB
SENT_WITH_REQUEST_BYTES = 256 * KIB
BROKER_CACHE_BYTES = 256 * MIB  # of programs, arguments and items
WORKER_ITEM_BYTES = 1 * GIB  # of one job's items, kept by a worker between rounds

# Results
RESULT_WINDOW_BYTES = 64 * MIB
STREAM_WINDOW_BYTES = 16 * MIB
STREAM_GRAIN_BYTES = 64  # charged for each streamed result on top of its pickle, for the object that it becomes
HELD_VALUE_BYTES = 1 * GIB  # of partial reductions on one worker

# State
MOVE_BYTES = 8 * MIB
REPLAY_BYTES = 64 * MIB
SNAPSHOT_BYTES = 2 * GIB
GRACE_S = 600.0  # how long state is kept for a client that has gone silent

# Sharing
TURN_S = 10.0  # the longest that an exclusive job keeps other jobs waiting, or waits for them
IDLE_TURN_S = 0.5  # an exclusive job keeps its devices through a pause this long
IDLE_MEMORY_S = 5.0  # any job keeps its declared memory through a pause this long
LEAST_WEIGHT, MOST_WEIGHT = 0.001, 1000.0
LEAST_LIMIT = 0.001

# Gangs
GANG_RANKS = 1024
GANG_CARD_BYTES = 1 * KIB
RELAY_WINDOW_BYTES = 8 * MIB  # of one rank's frames, on their way through the broker
RELAY_FRAME_BYTES = 256  # charged for each frame on top of its size

# Monitoring
ENDED_JOBS = 32
PAST_ROUNDS = 120  # of each job
BUSY_INTERVALS = 2048  # of each worker
TRACE_BYTES = 16 * MIB  # of one job's timeline, kept by its client

# Code, files and broadcast values
BROKER_ASSET_BYTES = 256 * MIB
HOST_CACHE_BYTES = 4 * GIB
PACKAGE_DATA_BYTES = 16 * MIB  # of the files in a package that are not Python
SHIPPED_FILES = 50_000  # in one package or upload

# Environments
IDLE_ENVIRONMENT_S = 60.0  # its workers stay this long after its last client has left

# What grains print and log, for each job on each worker
OUTPUT_LINES_AT_ONCE = 500
OUTPUT_LINES_PER_S = 50
OUTPUT_LINE_CHARACTERS = 4000
LOG_RECORD_BYTES = 65536  # what a log record holds besides its text

# What grains give to `gf.report`, for each job on each worker. Each KiB of a large report counts as one more.
REPORTS_AT_ONCE = 10_000
REPORTS_PER_S = 2000
REPORT_BYTES = 1 * MIB
UNREAD_REPORT_BYTES = 32 * MIB  # of one job, on their way to `on_report`
CANCEL_GRACE_S = 1.0
REPORTING_CANCEL_GRACE_S = 10.0  # for a job whose grains report, and so can be asked to stop

# Models
KEPT_VALUES = 1024  # on one worker
KEPT_LISTED = 64  # of those, in `status`
TUNED_GROUP_BYTES = 64 * MIB  # of the items and results of one call, with `vectorize="auto"`

# Detached runs
RUN_SNAPSHOT_BYTES = 1 * GIB
RUN_LOG_BYTES = 64 * MIB
RUN_PIECE_BYTES = 4 * MIB  # of a snapshot, a log or files, in one message
RUN_KEPT_S = 7 * 86400.0
HOST_REQUESTS = 64  # that wait for one supervisor's answer

# Counts
VECTORIZE = 1 << 20
GRAINS = 1 << 48
JOBS_PER_CLIENT = 1024
LABELS = 64
LANES = 64
NAME_CHARACTERS = 200
REMEMBERED_FUNCTIONS = 1024
