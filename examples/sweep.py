"""Tune a small network with Optuna, which stops the trials that fall behind while they run."""

import argparse
from concurrent.futures import FIRST_COMPLETED, wait

import grainflow as gf


@gf.keep
def spirals():
    """Two interleaved spirals, which each worker builds once for all its trials. Every fourth point is held out."""
    xp = gf.device().xp
    turn = xp.linspace(0.5, 3 * xp.pi, 1000)
    labels = xp.arange(1000) // 4 % 2
    points = xp.stack([xp.cos(turn), xp.sin(turn)], 1) * (turn * (2 * labels - 1) / 5)[:, None]
    is_held_out = xp.arange(1000) % 4 == 0
    return points[~is_held_out], labels[~is_held_out], points[is_held_out], labels[is_held_out]


def train(rate, width, epochs):
    """Returns the loss on the held-out points. `gf.report` raises `gf.Stopped` once the trial has been pruned."""
    xp, (points, labels, test_points, test_labels) = gf.device().xp, spirals()
    weights, bias = gf.rng().standard_normal((2, width)), gf.rng().standard_normal(width)
    output = xp.zeros(width)
    for epoch in range(epochs):
        for _ in range(50):
            hidden = xp.tanh(points @ weights + bias)
            error = (0.5 + xp.tanh(hidden @ output / 2) / 2 - labels) / len(labels)
            inner = error[:, None] * output * (1 - hidden**2)
            output -= rate * error @ hidden
            weights -= rate * points.T @ inner
            bias -= rate * inner.sum(0)
        scores = xp.tanh(test_points @ weights + bias) @ output
        loss = float(xp.logaddexp(0, scores * (1 - 2 * test_labels)).mean())
        gf.report(epoch=epoch, loss=loss)
    return loss


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=30, help="how many (default: %(default)s)")
    parser.add_argument("--epochs", type=int, default=40, help="of a whole trial (default: %(default)s)")
    args = parser.parse_args()
    if min(args.trials, args.epochs) < 1:
        parser.error("--trials and --epochs must be at least 1")
    import optuna  # only this script needs it, and not the workers

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(pruner=optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=3))
    trials, running = [], {}

    def judge(report):
        trial = trials[report.index]
        trial.report(report.values["loss"], report.values["epoch"])
        if trial.should_prune():
            report.stop()

    with gf.Client() as client, client.executor(on_report=judge) as executor:
        while len(trials) < args.trials or running:
            # A trial is chosen only when a worker is free for it, so that it learns from all that have ended.
            while len(trials) < args.trials and len(running) < max(executor.lanes, 1):
                trials.append(trial := study.ask())
                rate, width = trial.suggest_float("rate", 0.01, 3, log=True), trial.suggest_int("width", 8, 64)
                running[executor.submit(train, rate, width, args.epochs)] = trial
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                try:
                    study.tell(running[future], future.result())
                except gf.Stopped:
                    study.tell(running[future], state=optuna.trial.TrialState.PRUNED)
                del running[future]

    pruned = study.get_trials(states=[optuna.trial.TrialState.PRUNED])
    rate, width = study.best_params["rate"], study.best_params["width"]
    print(f"{len(pruned)} of {len(trials)} trials were pruned.")
    print(f"The best loss is {study.best_value:.3f}, with a rate of {rate:.2g} and a width of {width}.")


if __name__ == "__main__":
    main()
