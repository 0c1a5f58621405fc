"""A real OpenEnv server and client, on loopback."""

import threading

import pytest
import uvicorn
from fixed import config, train
from loopback import free_port
from tiny import byte_tokenizer, causal_model

import rlprm
from rlprm.rollout.backend import Continuation, SharedBackend

pytestmark = pytest.mark.slow


@pytest.fixture
def url():
    server = pytest.importorskip("openenv.core.env_server")

    class Bid(server.Action):
        amount: str

    class Auction(server.Environment):
        SUPPORTS_CONCURRENT_SESSIONS = True
        state = server.State()

        def reset(self, **_):
            return server.Observation()

        def step(self, action, **_):
            return server.Observation(reward=int(action.amount))

    app, port = server.create_app(Auction, Bid, server.Observation, max_concurrent_envs=8), free_port()
    running = uvicorn.Server(uvicorn.Config(app, "127.0.0.1", port, log_level="error"))
    threading.Thread(target=running.run, daemon=True).start()
    yield f"http://127.0.0.1:{port}"
    running.should_exit = True


def test_a_client_trains_within_the_servers_limit_on_sessions(tmp_path, url, monkeypatch):
    from openenv.core import GenericEnvClient

    class Bidder:
        def __init__(self):
            self.client = GenericEnvClient(base_url=url).sync()

        def reset(self, **_):
            self.client.reset()
            return "Bid."

        def bid(self, amount: str) -> str:
            """Bids.

            Args:
                amount: A whole number.
            """
            self.reward = self.client.step({"amount": amount}).reward
            return "Noted."

    def turn(request, sampling):
        added = Continuation()
        added.take(byte_tokenizer().encode("<|end|>" if request.spent else f"<bid>{request.seed[-1]}</bid>"), sampling)
        return added

    def paid(environments, **_):
        return [each.reward for each in environments]

    monkeypatch.setattr(SharedBackend, "extend", lambda _, requests, sampling: [turn(r, sampling) for r in requests])
    args, options = config(tmp_path, max_completion_length=64), {"processing_class": byte_tokenizer()}
    train(trainer := rlprm.GRPOTrainer(causal_model(), paid, args, environment_factory=Bidder, **options))
    assert [(row["reward"], row["lost_episodes"]) for row in trainer.state.log_history[:2]] == [(1.5, 0)] * 2
