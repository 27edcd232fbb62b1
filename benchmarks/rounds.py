"""A simulated round beside ByzFL's: 20 clients, 3 liars, batch 32, NNM with the trimmed mean."""

import byzfl
import torch
from timing import print_row, take_turns
from torch.utils.data import DataLoader, TensorDataset

import unswayed as us

device = "cuda" if torch.cuda.is_available() else "cpu"
shards = [(torch.rand(3200, 1, 28, 28), torch.randint(10, (3200,))) for _ in range(17)]
RULE = {
    "aggregator_info": {"name": "TrMean", "parameters": {"f": 3}},
    "pre_agg_list": [{"name": "NNM", "parameters": {"f": 3}}],
}


def peer_round(model, attack):
    common = {"model_name": model, "device": device, "learning_rate": 0.01, "weight_decay": 0.0}
    common |= {"milestones": [], "learning_rate_decay": 1.0, "optimizer_name": "SGD"}
    options = {"loss_name": "NLLLoss", "LabelFlipping": False, "nb_labels": 10, "momentum": 0.9}
    options |= {**common, "store_per_client_metrics": False}
    loaders = [DataLoader(TensorDataset(*shard), 32, shuffle=True) for shard in shards]
    clients = [byzfl.Client({**options, "training_dataloader": loader}) for loader in loaders]
    server = byzfl.Server({**common, **RULE, "test_loader": loaders[0]})
    searching = {**RULE, "f": 3} if attack.startswith("Optimal") else {}
    liars = byzfl.ByzantineClient({"name": attack, "f": 3, "parameters": searching})

    def play():
        weights = server.get_dict_parameters()
        for client in clients:
            client.set_model_state(weights)
            client.compute_gradients()
        honest = [client.get_flat_gradients_with_momentum() for client in clients]
        server.update_model_with_gradients(honest + liars.apply_attack(honest))

    return play


for model, attack, poison, repeats in [
    ("fc_mnist", "ALittleIsEnough", us.ALIE(), 20),
    ("cnn_mnist", "ALittleIsEnough", us.ALIE(), 3),
    ("fc_mnist", "Optimal_ALittleIsEnough", us.AdaptiveALIE(), 3),
]:
    rule = us.NearestNeighborMixing(us.TrimmedMean(3), 3)
    network = getattr(byzfl.fed_framework.models, model)().to(device)
    federation = us.Federation(
        network, shards, aggregator=rule, byzantine=3, poison=poison, lr=0.01
    )
    contenders = {"ByzFL": peer_round(model, attack), "ours": federation.step}
    times = take_turns(contenders, repeats if device == "cpu" else 21)
    print_row(f"{model}, {attack}", times, "ByzFL")
