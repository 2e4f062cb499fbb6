"""Fashion-MNIST with Flower, on FedAvg or on BEER."""
