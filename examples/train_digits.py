"""A fused MLP on scikit-learn's handwritten digits, trained in float32 and under both autocasts.

The data are the UCI set "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak.
"""

import torch
from sklearn.datasets import load_digits

import halfwise as hw

MODES = {"float32": None, "bfloat16 autocast": torch.bfloat16, "float16 autocast": torch.float16}
EPOCHS = 30
HELD_OUT = 500


def accuracy_after_training(dtype):
    images, labels = (torch.as_tensor(array) for array in load_digits(return_X_y=True))
    torch.manual_seed(0)
    order = torch.randperm(len(images))
    images, test, train = images.float() / 16, order[:HELD_OUT], order[HELD_OUT:]

    model = hw.nn.MLP([64, 256, 128, 10], activation="gelu")
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    scaler = torch.amp.GradScaler("cpu", enabled=dtype is torch.float16)
    autocast = torch.autocast("cpu", dtype, enabled=dtype is not None)
    for _ in range(EPOCHS):
        for batch in train[torch.randperm(len(train))].split(64):
            optimizer.zero_grad()
            with autocast:
                loss = torch.nn.functional.cross_entropy(model(images[batch]), labels[batch])
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        schedule.step()

    with torch.no_grad(), autocast:
        return (model(images[test]).argmax(1) == labels[test]).float().mean().item()


if __name__ == "__main__":
    for name, dtype in MODES.items():
        print(f"{name:>18}: {accuracy_after_training(dtype):.1%} of {HELD_OUT} held-out digits")
