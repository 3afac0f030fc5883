"""Runs train. Exported from a notebook.

Python 3.12, scikit-learn 1.9.1, torch 2.13.0
"""

import argparse
import os

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

digits = load_digits()
images = torch.tensor(digits.data / 16, dtype=torch.float32)
labels = torch.tensor(digits.target)
training = TensorDataset(images[:1536], labels[:1536])

torch.manual_seed(0)
untrained = nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10))

BATCH, EPOCHS = 64, 8


def fit(model, rank, size):
    sampler = DistributedSampler(training, num_replicas=size, rank=rank)
    loader = DataLoader(
        training, BATCH // size, sampler=sampler, num_workers=1, persistent_workers=True
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    losses = []
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        for inputs, targets in loader:
            optimizer.zero_grad()
            loss = cross_entropy(model(inputs), targets)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        if epoch % 4 == 3:
            print(f"epoch {epoch + 1}: loss {losses[-1]:.3f}")
    return losses


def train(model):
    dist.init_process_group("gloo")
    losses = fit(DistributedDataParallel(model), dist.get_rank(), dist.get_world_size())
    dist.destroy_process_group()
    return model, losses


def main():
    if "RANK" not in os.environ:  # Without torchrun, this is the only rank.
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    parser = argparse.ArgumentParser(
        description=train.__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.parse_args()
    result = train(model=untrained)
    if result is not None:
        print(result)


if __name__ == "__main__":
    main()
