"""DreamerV3's forward pass in numpy, and run folders in the layouts that the JAX code writes.

The reference makes up each weight when it first needs it. It shares no code with the loader, and
is itself held to the original's traces where those are at hand.
"""

import pickle
from collections import namedtuple

import numpy as np
import yaml
from scipy.special import expit, softmax

from robustgate.config.base import merged

GENERATIONS = ("2023", "2024", "current")
OptimiserState = namedtuple("OptimiserState", "count moments")
ACTIVATIONS = {
    "silu": lambda x: x * expit(x),
    "relu": lambda x: np.maximum(x, 0),
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "gelu": lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
}


def config_of(generation, task="dmc_walker_walk", **changes):
    net = {"act": "silu", "norm": "layer" if generation == "2023" else "rms", "units": 12}
    rssm = net | {"deter": 16, "stoch": 3, "classes": 5, "unimix": 0.01}
    actor = net | {"layers": 2, "minstd": 0.1, "maxstd": 1.0, "unimix": 0.01}
    head = net | {"layers": 1, "bins": 255}
    config = {"task": task, "env": {"dmc": {"size": [16, 16], "repeat": 2, "camera": -1}}}
    old = {"actor": actor, "actor_dist_disc": "onehot", "actor_dist_cont": "normal", "horizon": 333}
    old["wrapper"] = {"length": 0, "reset": True, "discretize": 0}
    if generation == "2023":
        head |= {"dist": "symlog_disc", "symlog_inputs": False}
        actor["symlog_inputs"] = False
        encoder = {"mlp_keys": ".*", "cnn_keys": ".*", "mlp_layers": 2, "minres": 4}
        config |= old | {"rssm": rssm | {"initial": "learned"}, "critic": head, "reward_head": head}
        config |= {"encoder": net | encoder | {"symlog_inputs": True}}
        config |= {"task_behavior": "Greedy", "critic_type": "vfunction"}
        return merged(config | {"jax": {"precision": "float32"}}, changes)
    rssm |= {"imglayers": 2, "obslayers": 1, "dynlayers": 1, "absolute": False, "blocks": 4}
    encoder = net | {"layers": 2, "mults": [2, 3], "kernel": 5, "symlog": True}
    encoder["outer"] = generation == "2024"
    agent = {"dyn": {"typ": "rssm", "rssm": rssm}, "enc": {"typ": "simple", "simple": encoder}}
    config |= {"random_agent": False, "jax": {"compute_dtype": "float32"}}
    if generation == "2024":
        head["dist"], agent["enc"]["spaces"] = "symexp_twohot", ".*"
        config["jax"]["param_dtype"] = "float32"
        config |= old | agent | {"critic": head, "rewhead": head, "valnorm": {"impl": "off"}}
        return merged(config, changes)
    head["output"] = "symexp_twohot"
    agent |= {"policy": actor, "value": head, "rewhead": head, "valnorm": {"impl": "none"}}
    agent |= {"policy_dist_disc": "categorical", "policy_dist_cont": "bounded_normal"}
    return merged(config | {"agent": agent | {"horizon": 333}}, changes)


def convolved(images, kernel, stride):
    padding = [(0, 0)]
    for side, extent in zip(images.shape[1:3], kernel.shape, strict=False):
        total = max((-(-side // stride) - 1) * stride + extent - side, 0)
        padding.append((total // 2, total - total // 2))
    padded = np.pad(images, [*padding, (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, kernel.shape[:2], (1, 2))
    return np.einsum("bhwcij,ijco->bhwo", windows[:, ::stride, ::stride], kernel, optimize=True)


def mixed(logits, share):
    return (1 - share) * softmax(logits, -1) + share / logits.shape[-1]


def symexp(x):
    return np.sign(x) * np.expm1(np.abs(x))


class Reference:
    def __init__(self, config, weights=None, seed=0):
        self.config, self.weights = config, weights or {}
        self.generator = None if weights else np.random.default_rng(seed)
        self.generation = "current" if "agent" in config else "2024" if "dyn" in config else "2023"
        self.agent = config.get("agent", config)
        self.rssm = self.agent.get("dyn", self.agent)["rssm"]
        self.encoder = self.agent.get("encoder") or self.agent["enc"]["simple"]

    def pick(self, *choices):
        return choices[GENERATIONS.index(self.generation)]

    def weight(self, name, *shape, centre=0.0):
        name = self.pick("agent/", "agent/", "") + name
        if name not in self.weights:
            spread = 1.3 / np.prod(shape[:-1]) ** 0.5 if len(shape) > 1 else 0.3
            self.weights[name] = self.generator.normal(centre, spread, shape).astype(np.float32)
        return self.weights[name].astype(float)

    def affine(self, name, x, size, centre=0.0):
        kernel = self.weight(f"{name}/kernel", x.shape[-1], size)
        return x @ kernel + self.weight(f"{name}/bias", size, centre=centre)

    def layer(self, name, x, keys, size=12, product=np.matmul, shape=None, activates=True):
        x = product(x, self.weight(f"{name}/kernel", *(shape or (x.shape[-1], size))))
        if self.generation != "2023" or keys["norm"] == "none":
            x = x + self.weight(f"{name}/bias", x.shape[-1])
        newest = name.replace("linear", "norm") if "linear" in name else f"{name}norm"
        norm = self.pick(f"{name}/norm", f"{name}/norm", newest)
        if keys["norm"] == "layer":
            x = x - x.mean(-1, keepdims=True)
        if keys["norm"] != "none":
            x = x / np.sqrt((x**2).mean(-1, keepdims=True) + self.pick(1e-3, 1e-4, 1e-4))
            x = x * self.weight(f"{norm}/scale", x.shape[-1], centre=1)
        if keys["norm"] == "layer":
            x = x + self.weight(f"{norm}/{self.pick('bias', 'offset', 'shift')}", x.shape[-1])
        return ACTIVATIONS[keys["act"]](x) if activates else x

    def layers(self, prefix, x, keys, count):
        for index in range(count):
            x = self.layer(f"{prefix}{index}", x, keys)
        return x

    def seen(self, x):
        keys = self.encoder
        count = len(keys["mults"]) if "mults" in keys else int(np.log2(x.shape[2] / keys["minres"]))
        for index in range(count):
            keeps_size = index == 0 and (keys.get("outer") or keys.get("debug_outer"))
            pools = self.generation == "current" and not keys.get("strided") and not keeps_size

            def product(x, kernel, stride=1 if keeps_size or pools else 2, pools=pools):
                x = convolved(x, kernel, stride)
                corners = [x[:, row::2, column::2] for row in (0, 1) for column in (0, 1)]
                return np.max(corners, 0) if pools else x

            name = self.pick("wm/enc/cnn/s{}res", "enc/conv{}", "enc/cnn{}").format(index)
            side = keys.get("kernel", 4)
            x = self.layer(name, x, keys, product=product, shape=(side, side, x.shape[-1], 4))
        return x.reshape(len(x), -1)

    def embedded(self, observation):
        """Of the keys that the encoder reads, in the environment's order."""
        names = sorted(observation) if self.generation == "current" else observation
        arrays, keys, parts = [observation[name] for name in names], self.encoder, []
        if vectors := [x.reshape(len(x), -1) for x in arrays if x.dtype != np.uint8]:
            x = np.concatenate(vectors, 1)
            if keys.get("symlog") or keys.get("symlog_inputs"):
                x = np.sign(x) * np.log1p(np.abs(x))
            prefix = self.pick("wm/enc/mlp/h", "enc/mlp", "enc/mlp")
            parts.append(self.layers(prefix, x, keys, keys.get("layers") or keys["mlp_layers"]))
        if images := [x for x in arrays if x.dtype == np.uint8]:
            parts.append(self.seen(np.concatenate(images, -1) / 255 - 0.5))
        return np.concatenate(parts[:: self.pick(-1, 1, 1)], 1)

    def next_deter(self, deter, stoch, action):
        keys, size = self.rssm, self.rssm["deter"]
        if self.generation == "2023":
            x = self.layer("wm/rssm/img_in", np.hstack([stoch, action]), keys)
            x = self.layer("wm/rssm/gru", np.hstack([deter, x]), keys, 3 * size, activates=False)
            reset, candidate, update = np.split(x, 3, 1)
        else:
            count = keys["blocks"]

            def blockwise(x, kernel):
                return np.hstack(list(map(np.matmul, np.split(x, count, 1), kernel)))

            inputs = enumerate((deter, stoch, action))
            shared = [self.layer(f"dyn/dynin{index}", x, keys) for index, x in inputs]
            x = np.hstack([np.hstack([block, *shared]) for block in np.split(deter, count, 1)])
            for index in range(keys["dynlayers"]):
                name = self.pick("", "dyn/dyn", "dyn/dynhid") + str(index)
                shape = (count, x.shape[1] // count, size // count)
                x = self.layer(name, x, keys, product=blockwise, shape=shape)
            name = self.pick("", "dyn/dyncore", "dyn/dyngru")
            x = blockwise(x, self.weight(f"{name}/kernel", count, size // count, 3 * size // count))
            thirds = np.split(x + self.weight(f"{name}/bias", 3 * size), 3 * count, 1)
            reset, candidate, update = (np.hstack(thirds[gate::3]) for gate in range(3))
        update = expit(update - 1)
        return update * np.tanh(expit(reset) * candidate) + (1 - update) * deter

    def log_chances(self, x, kind):
        keys = self.rssm
        if self.generation == "2023":
            x, last = self.layer(f"wm/rssm/{kind}_out", x, keys), f"wm/rssm/{kind}_stats"
        else:
            prefix = "dyn/prior" if (kind, self.generation) == ("img", "current") else f"dyn/{kind}"
            x, last = self.layers(prefix, x, keys, keys[f"{kind}layers"]), f"{prefix}logit"
        logits = self.affine(last, x, keys["stoch"] * keys["classes"])
        return np.log(mixed(logits.reshape(len(x), keys["stoch"], -1), keys["unimix"]))

    def scalar(self, x, name, keys):
        bins = keys["bins"]
        x = self.layers(name + self.pick("/h", "/h", "/mlp/linear"), x, keys, keys["layers"])
        size = bins + self.pick(0, bins % 2, 0)
        trained = -np.minimum((np.linspace(-20, 20, size) - 1) ** 2, 60)  # no mass on bins of 5e8
        last = name + self.pick("/dist_out/out", "/dist/out", "/head/logits")
        chances = softmax(self.affine(last, x, size, trained)[:, :bins], 1)
        if self.generation == "2023":
            return symexp(chances @ np.linspace(-20, 20, bins))
        half = symexp(np.linspace(-20, 0, (bins + 1) // 2))
        return chances @ np.concatenate([half, -half[::-1][bins % 2 :]])

    def policy(self, x, size, is_discrete):
        keys = self.agent.get("policy") or self.agent["actor"]
        prefix = self.pick("task_behavior/ac/actor/h", "actor/h", "pol/mlp/linear")
        x = self.layers(prefix, x, keys, keys["layers"])
        at = self.pick("task_behavior/ac/actor/dist_out/", "actor/action/", "pol/head/action/")
        if is_discrete:
            logits = self.affine(at + self.pick("out", "out", "logits"), x, size)
            return {"action_chances": mixed(logits, self.pick(1, 1, 0) * keys["unimix"])}
        mean = np.tanh(self.affine(at + self.pick("out", "out", "mean"), x, size))
        share = expit(self.affine(at + self.pick("std", "std", "stddev"), x, size) + 2)
        std = keys["minstd"] + share * (keys["maxstd"] - keys["minstd"])
        return {"action_mean": mean, "action_std": std}

    def trace(self, observations, stochs, actions, size):
        """Return each step's outputs, given its draws of the latent and the action."""
        batch, is_discrete, rows = stochs.shape[1], actions.dtype.kind == "i", []
        deter = np.zeros((batch, self.rssm["deter"]))
        stoch, action = np.zeros((batch, stochs[0, 0].size)), np.zeros((batch, size))
        if self.rssm.get("initial") == "learned":
            deter = deter + np.tanh(self.weight("wm/rssm/initial", deter.shape[1]))
            likeliest = self.log_chances(deter, "img").argmax(2)
            stoch = np.eye(self.rssm["classes"])[likeliest].reshape(batch, -1)
        for step in range(len(stochs)):
            deter = self.next_deter(deter, stoch, action)
            x = self.embedded({key: array[step] for key, array in observations.items()})
            x = x if self.rssm.get("absolute") else np.hstack([deter, x])
            stoch = stochs[step].reshape(batch, -1)
            action = np.eye(size)[actions[step]] if is_discrete else actions[step].clip(-1, 1)
            features, agent = np.hstack([deter, stoch]), self.agent
            critic = self.pick("task_behavior/critic/net", "critic", "val")
            reward = self.pick("wm/rew", "rew", "rew"), agent.get("rewhead") or agent["reward_head"]
            rows.append(
                {
                    "deter": deter,
                    "posterior_logits": self.log_chances(x, "obs"),
                    "prior_logits": self.log_chances(deter, "img"),
                    "value": self.scalar(features, critic, agent.get("value") or agent["critic"]),
                    "reward": self.scalar(features, *reward),
                    **self.policy(features, size, is_discrete),
                }
            )
        return {key: np.stack([row[key] for row in rows]) for key in rows[0]}

    def save(self, folder, layout=None):
        """Write a run folder, with entries that training alone needs. Return the weights' file."""
        extras = self.pick(
            ("wm/dec/mlp/h0/kernel", "wm/cont/h0/kernel", "task_behavior/critic/slow/h0/kernel"),
            ("dec/mlp0/kernel", "con/h0/kernel", "slowcritic/h0/kernel", "updater/updates/value"),
            ("dec/sp0/kernel", "con/head/logit/bias", "slowval_count/value", "retnorm/lo/value"),
        )
        prefix = self.pick("agent/", "agent/", "")
        weights = self.weights | {prefix + name: np.zeros(2, np.float32) for name in extras}
        optimiser = self.pick("agent/wm/model_opt/state", "agent/opt/state", "opt/state/0")
        weights = dict(sorted(weights.items())) | {optimiser: (OptimiserState(np.int32(1), {}),)}
        saved = weights if prefix else {"params": weights, "counters": {"updates": 1}}
        path = folder / (layout or self.pick(*["checkpoint.ckpt"] * 2, "ckpt/20250101T000000"))
        if path.suffix:
            saved = {"step": 1, "agent": saved, "replay": None, "_timestamp": 0.0}
        else:
            path = path / "agent.pkl"
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.parent != folder:
            (path.parent.parent / "latest").write_text(path.parent.name)
        path.write_bytes(pickle.dumps(saved))
        (folder / "config.yaml").write_text(yaml.safe_dump(self.config))
        return path
