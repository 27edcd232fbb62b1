"""Train on a spreadsheet export, then federate it by site. It writes to the current folder."""

import csv
from pathlib import Path

from sklearn.datasets import load_breast_cancer

import unswayed as us

# The Wisconsin breast cancer data (Wolberg, Street and Mangasarian), as a German Excel saves it.
data = load_breast_cancer()
with Path("tumours.csv").open("w", encoding="utf-8-sig", newline="") as file:
    table = csv.writer(file, delimiter=";")
    table.writerows([["Biopsies"], [], ["id", "site", *data.feature_names, "diagnosis"]])
    for number, (row, label) in enumerate(zip(data.data, data.target, strict=True)):
        numbers = [str(value).replace(".", ",") for value in row]
        table.writerow([number, f"clinic {number % 5}", *numbers, data.target_names[label]])

settings = {
    "data": "tumours.csv",
    "label": "diagnosis",
    "site": "site",
    "ignore": ["id"],
    "epsilon": 0.05,
    "frozen": ["mean radius", "mean area"],
    "feature_radius": {"mean texture": 2.0},
}
alone = us.run("train", **settings, epochs=30)
together = us.run("simulate", **settings, byzantine=1, poison="sign-flip", rounds=200)
for result in (alone, together):
    print(
        f"{result['out']}: {result['accuracy']:.1%} clean, {result['robust_accuracy']:.1%} robust"
    )
print(us.predict(together["out"], "tumours.csv")[0])
