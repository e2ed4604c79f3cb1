from examples.train_digits import MODES, accuracy_after_training


def test_every_mode_trains_to_the_same_accuracy(own_kernels):
    accuracies = [accuracy_after_training(dtype) for dtype in MODES.values()]
    assert min(accuracies) > 0.95
    assert max(accuracies) - min(accuracies) <= 0.01
