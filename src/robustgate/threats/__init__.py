"""One module for each family of threats. Importing this package imports no torch."""

from importlib import import_module
from pkgutil import iter_modules

from robustgate.threats import (
    auto,
    bounded,
    camera,
    custom,
    faults,
    gradient,
    instructions,
    learned,
    search,
    sensor,
)
from robustgate.threats.base import OWN_KINDS, THREATS

THREATS.update(
    noise=bounded.UniformNoise,
    fgsm=gradient.Fgsm,
    pgd=gradient.Pgd,
    persistent=gradient.Persistent,
    jsma=gradient.Jsma,
    square=search.Square,
    learned=learned.Learned,
    auto=auto.Auto,
    gaussian_noise=sensor.GaussianNoise,
    blur=camera.Blur,
    resize=camera.Resize,
    jitter=camera.Jitter,
    brightness=camera.Brightness,
    contrast=camera.Contrast,
    occlusion=camera.Occlusion,
    jpeg=camera.Jpeg,
    bias=sensor.Bias,
    dropout=sensor.Dropout,
    delay=sensor.Delay,
    frozen=sensor.Frozen,
    paraphrase=instructions.Paraphrase,
    typos=instructions.Typos,
    prompt_inject=instructions.PromptInject,
    figstep=instructions.FigStep,
    wrong_instruction=instructions.WrongInstruction,
)
OWN_KINDS.update(attack=custom.OwnAttack, corruption=custom.OwnCorruption)

# Each module of faults registers its own.
for _module in iter_modules(faults.__path__):
    import_module(f"{faults.__name__}.{_module.name}")
