"""Embed each line of a text file with the model all-MiniLM-L6-v2, which every worker loads once."""

import argparse
import functools
import sys
from pathlib import Path

import numpy as np

import grainflow as gf

MODEL = "Xenova/all-MiniLM-L6-v2"  # sentence-transformers/all-MiniLM-L6-v2, exported to ONNX
MOST_TOKENS = 256  # the model's own limit; the rest of a line is ignored


@gf.keep
def load(model):
    """Only the workers need these packages, and the model. On a cluster that stays, a second run finds it loaded."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Padding, Tokenizer, Truncation

    device = gf.device()

    def path_of(name):
        return str(Path(model, name)) if Path(model).is_dir() else hf_hub_download(model, name)

    provider = "CUDAExecutionProvider" if device.kind == "cuda" else "CPUExecutionProvider"
    if provider not in onnxruntime.get_available_providers():
        raise gf.DeviceError(f"{device.name} drives a GPU, so it needs onnxruntime-gpu in place of onnxruntime")
    if device.kind == "cuda":
        onnxruntime.preload_dlls()  # finds the CUDA libraries that pip installed
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # a CPU worker has one core
    session = onnxruntime.InferenceSession(path_of("onnx/model.onnx"), options, providers=[provider])
    if provider not in session.get_providers():  # it would go on, on the CPU
        raise gf.DeviceError(f"ONNX Runtime could not use the GPU of {device.name}: see that worker's output")

    tokenizer = Tokenizer.from_file(path_of("tokenizer.json"))
    tokenizer.padding, tokenizer.truncation = Padding(), Truncation(MOST_TOKENS)
    return tokenizer.compile(), session


def embed(model, lines):
    """A unit vector for each line: the mean over its tokens."""
    tokenizer, session = load(model)
    encodings = tokenizer.encode_batch(lines)
    ids = np.array([encoding.ids for encoding in encodings], "int64")
    mask = np.array([encoding.attention_mask for encoding in encodings], "int64")
    [tokens] = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})
    sums = tokens.sum(axis=1, where=mask[:, :, None] > 0)
    return list(sums / np.linalg.norm(sums, axis=1, keepdims=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="UTF-8 text")
    parser.add_argument("--output", type=Path, default="embeddings.npy", help="a row per line (default: %(default)s)")
    parser.add_argument("--batch", type=int, help="lines per call of the model (default: each worker finds its best)")
    parser.add_argument("--model", default=MODEL, help="on Hugging Face, or a folder that every worker has")
    args = parser.parse_args()
    if args.batch is not None and args.batch < 1:
        parser.error("--batch must be at least 1")
    if args.output.is_dir() or not args.output.parent.is_dir():
        parser.error(f"--output must be a file in a folder that exists, not {args.output}")
    try:
        with args.file.open(encoding="utf-8-sig") as file:
            lines = [line.removesuffix("\n") for line in file]
    except (OSError, ValueError) as error:
        sys.exit(f"cannot read {args.file}: {error}")
    if not lines:
        sys.exit(f"{args.file} has no lines")

    # A batch is padded to its longest line, so lines of like length go together.
    order = np.argsort([len(line) for line in lines], kind="stable")
    with gf.Client() as client:
        ordered = [lines[number] for number in order]
        vectors = client.map(functools.partial(embed, args.model), ordered, vectorize=args.batch or "auto")

    table = np.array(vectors)[np.argsort(order)]
    with args.output.open("wb") as file:
        np.save(file, table)
    print(f"wrote {len(table):,} vectors of {table.shape[1]} numbers to {args.output}")


if __name__ == "__main__":
    main()
