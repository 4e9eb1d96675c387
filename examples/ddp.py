"""Train one PyTorch model on several devices with DistributedDataParallel, in a gang."""

import argparse

import grainflow as gf


def train(comm, steps):
    """Ordinary PyTorch, as under torchrun. Returns the last loss, and the weights."""
    import torch
    from torch import distributed, nn

    device = gf.device().kind
    distributed.init_process_group()
    layers = nn.Sequential(nn.Linear(1, 64), nn.Tanh(), nn.Linear(64, 1))
    model = nn.parallel.DistributedDataParallel(layers.to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    torch.manual_seed(gf.seed())  # each rank draws its own samples
    for step in range(steps):
        x = 6 * torch.rand(256, 1, device=device) - 3
        loss = nn.functional.mse_loss(model(x), torch.sin(x))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        gf.report(step=step, loss=loss.detach())
    return loss.item(), nn.utils.parameters_to_vector(model.parameters()).tolist()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2, help="devices to use (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=300, help="of training (default: %(default)s)")
    args = parser.parse_args()
    if min(args.ranks, args.steps) < 1:
        parser.error("--ranks and --steps must be at least 1")

    with gf.Client() as client:
        losses, weights = zip(*client.gang(train, args.ranks, args.steps, progress=True), strict=True)
    outcome = "the same" if all(each == weights[0] for each in weights) else "different"
    print(f"Loss {sum(losses) / len(losses):.4f}. The {args.ranks} ranks have {outcome} weights.")


if __name__ == "__main__":
    main()
