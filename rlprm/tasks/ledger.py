"""A bundled environment: a bookkeeper posts a day's entries, one a turn. Its table is model-written."""

from random import Random
from typing import Any

ENTRIES = {
    "revenue": (
        *("Sold goods", "Billed a client for advice", "Earned a commission", "Delivered a subscription"),
        *("Licensed a patent out", "Charged for a repair", "Let a room", "Earned royalties"),
    ),
    "expenses": (
        *("Paid the rent", "Paid wages", "Paid for electricity", "Paid for advertising"),
        *("Paid a bank fee", "Paid for travel", "Paid for cleaning", "Paid the auditor"),
    ),
    "equipment": (
        *("Bought a van", "Bought a lathe", "Bought a server", "Bought a forklift"),
        *("Bought a crane", "Bought a generator", "Bought an oven", "Bought a printing press"),
    ),
    "inventory": (
        *("Bought goods to resell", "Received raw steel", "Stocked spare parts for sale", "Received flour for baking"),
        *("Restocked the shelves", "Received timber for chairs", "Took in cloth for shirts", "Stocked books to sell"),
    ),
    "loans": (
        *("Borrowed from a bank", "Repaid a mortgage", "Issued a bond", "Drew on a credit line"),
        *("Repaid a bank loan", "Redeemed a bond", "Signed a promissory note", "Took a bridge loan"),
    ),
    "equity": (
        *("Issued shares", "Bought back shares", "Paid a dividend", "The owner put in savings"),
        *("The owner drew money", "A partner bought in", "Options were exercised", "Held a rights issue"),
    ),
}
ACCOUNTS = {entry: account for account, entries in ENTRIES.items() for entry in entries}
TASK = f"Post each entry to one of these accounts: {', '.join(ENTRIES)}. The first is: "
CLOSED = "The books are closed."


class Ledger:
    """An episode is solved if every entry is posted rightly. The policy is never told whether one was."""

    def __init__(self, entries: int = 8) -> None:
        self._length = entries

    def reset(self, seed: int | None = None, **_: Any) -> str:
        self.entries = Random(seed).sample(list(ACCOUNTS), self._length)
        self.right: list[bool] = []
        self._rewarded = 0
        return TASK + self.entries[0]

    def post(self, account: str) -> str:
        """Posts the present entry, and shows the next.

        Args:
            account: The account's name.
        """
        if len(self.right) == self._length:
            raise ValueError("the books are closed")
        self.right.append(account.strip().lower() == ACCOUNTS[self.entries[len(self.right)]])
        return [*self.entries, CLOSED][len(self.right)]

    def get_turn_reward(self) -> float:
        """1 for each entry that the turn posted rightly."""
        earned, self._rewarded = sum(self.right[self._rewarded :]), len(self.right)
        return earned

    def get_reward(self) -> float:
        return float(sum(self.right) == self._length)
