"""Transcribe a folder of recordings with whisper-tiny, to a text file each. A second run does only what is new."""

import argparse
import functools
import sys
from itertools import chain
from pathlib import Path

import numpy as np

import grainflow as gf

MODEL = "openai/whisper-tiny"
RATE_HZ = 16_000  # the model's own
SUFFIXES = {".aac", ".aif", ".aiff", ".flac", ".m4a", ".mkv", ".mov", ".mp3", ".mp4", ".ogg", ".opus", ".wav", ".webm"}


def load(model, device):
    """Only the workers need these packages, and the model."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    whisper = transformers.WhisperForConditionalGeneration.from_pretrained(model)
    return transformers.WhisperProcessor.from_pretrained(model), whisper.to(device.kind)


def samples_of(recording):
    """Its sound as one channel at the model's rate, whatever its format."""
    import av

    resampler = av.AudioResampler("flt", "mono", RATE_HZ)
    try:
        with av.open(str(recording)) as container:
            decoded = container.decode(audio=0) if container.streams.audio else []
            pieces = [piece.to_ndarray()[0] for frame in chain(decoded, [None]) for piece in resampler.resample(frame)]
    except av.FFmpegError as error:
        raise ValueError(f"it cannot be decoded: {error.strerror}") from None
    if not pieces:
        raise ValueError("it has no sound")
    return np.concatenate(pieces)


def transcribe(item):
    name, recording = item
    processor, whisper = gf.device().state
    samples = samples_of(recording)
    # The model hears 30 s at a time. Its timestamps tell it where to go on in a longer recording.
    fit = {"truncation": False, "padding": "longest"} if len(samples) > 30 * RATE_HZ else {}
    heard = processor(samples, sampling_rate=RATE_HZ, return_tensors="pt", return_attention_mask=True, **fit)
    [tokens] = whisper.generate(**heard.to(whisper.device), return_timestamps=True)
    text = processor.decode(tokens, skip_special_tokens=True).strip()
    # The suffix stays, so that talk.mp3 and talk.wav do not claim one name.
    gf.output(f"{name}.txt").write_text(text + "\n", encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="sound or video files, at any depth")
    parser.add_argument("--output", type=Path, default="transcripts", help="a folder (default: %(default)s)")
    parser.add_argument("--model", default=MODEL, help="on Hugging Face, or a folder that every worker has")
    args = parser.parse_args()
    if not args.folder.is_dir():
        parser.error(f"{args.folder} is not a folder")
    try:
        recordings = [file for file in gf.files(args.folder) if file.suffix.lower() in SUFFIXES]
        if not recordings:
            sys.exit(f"no file in {args.folder} ends in one of {' '.join(sorted(SUFFIXES))}")
        args.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(str(error))

    names = [Path(file.source).relative_to(args.folder).as_posix() for file in recordings]
    with gf.Client() as client:
        results = client.map(
            transcribe,
            list(zip(names, recordings, strict=True)),
            setup=functools.partial(load, args.model),
            outputs=args.output,
            checkpoint=args.output / ".checkpoint",
            key=lambda item: item[0],
            errors="return",
        )

    failures = [f"{file}: {error}" for file, error in zip(recordings, results, strict=True) if error is not None]
    print(f"{len(recordings) - len(failures):,} of {len(recordings):,} recordings are transcribed in {args.output}")
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
