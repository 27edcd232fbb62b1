"""The toy problem, the ψ-transforms, and the lower bound's construction. Writes theory.png."""

import numpy as np
from matplotlib.figure import Figure

from unswayed import theory

figure = Figure(figsize=(10, 3.6), layout="constrained")
stripes, transforms = figure.subplots(1, 2)

toy, x = theory.alternating_labels(), np.linspace(0, 0.999, 1000)
for name, classifier, style in (("Bayes", toy.bayes, "-"), ("All one", np.ones_like, "--")):
    label = f"{name}: errors {toy.errors(classifier)}"
    stripes.plot(x, classifier(x), style, label=label)
    print(label)
stripes.set(title="Natural, boundary and robust error", xlabel="x", ylabel="f(x)", ylim=(-1.2, 2))
stripes.legend()

thetas = np.linspace(0, 1, 200)
for loss in (theory.HINGE, theory.EXPONENTIAL, theory.LOGISTIC):
    (line,) = transforms.plot(thetas, loss.psi(thetas), label=f"ψ, {loss.name}")
    examples = [theory.tight_example(loss, theta) for theta in np.linspace(0.1, 0.9, 5)]
    errors = np.array([e.excess_robust_error - e.boundary_term for e in examples])
    risks = np.array([e.excess_surrogate_risk for e in examples])
    transforms.scatter(errors, risks, color=line.get_color())
    print(f"{loss.name}: the construction is within {abs(risks - loss.psi(errors)).max():.0e} of ψ")
transforms.set(
    title="Constructed classifiers lie on the bound",
    xlabel="Excess robust error",
    ylabel="Excess surrogate risk",
)
transforms.legend()
figure.savefig("theory.png")
