"""Seeded random flags and contexts, for comparing evaluators.

Sensible rules are what people write, and every evaluator agrees on them. Wild rules put any value
anywhere, and only flagd can say what they mean.
"""

import random

from relay.flags.evaluation.operators import OPERATORS

WORDS = ["", "a", "eu", "us", "Ann", "ann@example.com", "é☃", "x" * 30, "y" * 300]
VERSIONS = ["1.0.0", "1.2", "v2", "V1.2.3", "1.2.3-rc.1", "1.2.3-rc.10", "1.2.3-2", "2.0.0+b", "x"]
ODD_TEXT = [" ", " 1", "1", "1.5", "-2", "1e2", "0x1p2", "1e999", "inf", "NaN", "1_0", "true", "1."]
ODD_VERSIONS = ["01.2.3", "1.2-rc", "1.2.3-01", "1.2.3.4", "vv1", "1.2.3-", "1+b"]
NUMBERS = [0, 1, 2, 3, -1, -2, 10, 1.0, 1.5, 0.1, 1e-7, 1e6, 1e21, 2**53 + 1]
PATHS = ["word", "count", "version", "words", "counts", "user.name", "words.0", "absent", "any"]
SIGNS = ["=", "!=", "<", "<=", ">", ">=", "^", "~"]
VARIANTS = ["a", "eu", "us", "true", "false", "0", "1", "2", "3", "-1", "1.5", "Ann"]
PLAIN = sorted(OPERATORS.keys() | {"missing", "missing_some", "and", "or", "if", "?:"})


def flag(targeting, default="a"):
    variants = {name: f"value of {name}" for name in VARIANTS}
    return {
        "state": "ENABLED",
        "variants": variants,
        "defaultVariant": default,
        "targeting": targeting,
    }


class Sensible(random.Random):
    def context(self):
        return {
            "targetingKey": self.choice(["user", "ü", "u" * 40, "u" * 300]) + str(self.random()),
            "word": self.choice(WORDS),
            "count": self.randrange(-3, 12),
            "version": self.choice(VERSIONS),
            "words": self.sample(WORDS, self.randrange(4)),
            "counts": self.sample(range(9), self.randrange(4)),
            "user": {"name": self.choice(WORDS), "id": self.choice([7, 7.0, 0.5, 2**40, True])},
        }

    def rule(self, depth=2):
        if self.random() < 0.4:
            return self.fractional()
        then = self.rule(depth - 1) if depth else self.choice(VARIANTS)
        return {"if": [self.condition(2), then, self.choice([None, *VARIANTS])]}

    def fractional(self):
        shares = [[name, self.randrange(-5, 60)] for name in self.sample(VARIANTS, 3)] + [["us"]]
        seeded = {"cat": [{"var": "$flagd.flagKey"}, {"var": "targetingKey"}]}
        by = self.choice([seeded, {"var": "word"}, {"var": "user"}, {"var": "user.id"}, None])
        return {"fractional": [by, *shares] if by else shares}

    def condition(self, depth):
        word = {"var": self.choice(["word", "user.name"])}
        count = {self.choice("+-*"): [{"var": "count"}, self.randrange(4)]}
        if depth and self.random() < 0.5:
            name = self.choice(["and", "or", "!"])
            return {name: [self.condition(depth - 1) for _ in range(1 if name == "!" else 2)]}
        return self.choice(
            [
                {self.choice(["==", "!=", "===", "in"]): [word, self.choice(WORDS)]},
                {self.choice(["starts_with", "ends_with"]): [word, self.choice(WORDS)]},
                {self.choice(["<", "<=", ">", ">=", "=="]): [count, self.randrange(9)]},
                {"in": [word, self.sample(WORDS, 3)]},
                {"in": [self.choice(WORDS), {"var": "words"}]},
                {"sem_ver": [{"var": "version"}, self.choice(SIGNS), self.choice(VERSIONS)]},
                {self.choice(["some", "none"]): [{"var": "counts"}, {">": [{"var": ""}, 4]}]},
                {"missing": ["count", self.choice(["absent", "count"])]},
            ]
        )


class Wild(Sensible):
    def context(self):
        context = super().context() | {"any": self.constant(), "word": self.scalar()}
        context["items"] = [{"count": self.scalar(), "own": self.scalar()} for _ in range(2)]
        if self.random() < 0.3:
            context["targetingKey"] = self.choice([None, "", 7])
        return context

    def scalar(self):
        kinds = [WORDS, VERSIONS, ODD_TEXT, ODD_VERSIONS, NUMBERS, NUMBERS, [None, True, False]]
        return self.choice(self.choice(kinds))

    def constant(self):
        if self.random() < 0.8:
            return self.scalar()
        return [self.constant() for _ in range(self.randrange(4))]

    def rule(self, depth=2):
        value = self.operation(depth)
        # Most values name no variant, so also look at their truth and at a hash of their text.
        shares = [[name] for name in VARIANTS]
        return self.choice([value, {"!!": [value]}, {"fractional": [{"cat": [value]}, *shares]}])

    def value(self, depth):
        if depth and self.random() < 0.4:
            return self.operation(depth - 1)
        return {"var": self.choice(PATHS)} if self.random() < 0.4 else self.constant()

    def operation(self, depth):
        def values(count):
            return [self.value(depth) for _ in range(count)]

        items = self.choice([{"var": self.choice(["words", "counts", "items", "absent"])}, [1, 2]])
        item = {
            "var": self.choice(["count", "own", ".count"] if items == {"var": "items"} else [""])
        }
        match self.randrange(14):
            case 0:
                return {"sem_ver": [self.value(depth), self.choice([*SIGNS, "=="]), self.value(0)]}
            case 1:
                shares = [[self.choice(VARIANTS), *values(self.randrange(3))] for _ in range(2)]
                return {"fractional": [*values(self.randrange(2)), *shares]}
            case 2:
                test = {self.choice(["==", "<", "cat"]): [item, self.value(0)]}
                return {self.choice(["map", "filter", "all", "some", "none"]): [items, test]}
            case 3:
                fold = {
                    self.choice(["+", "cat", "or"]): [{"var": "accumulator"}, {"var": "current"}]
                }
                return {"reduce": [items, fold, self.scalar()]}
            case 4:
                return {"var": [self.choice(PATHS), *values(self.randrange(3))]}
            case 5:
                return {self.choice([*PLAIN, "unknown"]): self.value(depth)}
            case _:
                return {self.choice(PLAIN): values(self.choice([0, 1, 2, 2, 2, 2, 3, 3, 4]))}
