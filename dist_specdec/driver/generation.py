"""One request's output: which drafts are accepted, when it stops, and what its client is sent."""

import operator
from collections.abc import Callable

from dist_specdec.config.plan import Plan
from dist_specdec.config.request import Request
from dist_specdec.driver.encoder_source import split_prompt
from dist_specdec.driver.request_stats import StatsRecorder
from dist_specdec.driver.sampling import make_sampling
from dist_specdec.errors import Error, RequestError
from dist_specdec.protocol import ROOT, Outcome, Work
from dist_specdec.results import Delta, FailedDelta, FinishReason, Logprob, Result
from dist_specdec.text.grammar import Grammar
from dist_specdec.text.stream import TextStream

Deliver = Callable[[Delta], None]  # hands a piece of the output to the request's client
Postpone = Callable[[Callable[[], None]], None]  # has a task run before the next step's result


def count_accepted(outcome: Outcome) -> int:
    """The number of drafts accepted: the first ones, while each is the target's own next token."""
    drafts = zip(outcome.drafts, outcome.every_parent, outcome.tokens, strict=False)
    for depth, (draft, parent, token) in enumerate(drafts):
        if draft != token or parent != ROOT + depth:
            return depth
    return len(outcome.drafts)


class Generation:
    """A request's tokens and text, from its submission to its result.

    The `Driver` makes one for each request, and the `Scheduler` feeds it the target's tokens. It
    holds nothing on the ranks, so it survives preemption and their restart.
    """

    def __init__(
        self,
        request: Request,
        prompt: list[int],
        plan: Plan,
        text: TextStream,
        deliver: Deliver,
        grammar: Grammar | None = None,
        start: list[int] | None = None,
        postpone: Postpone = operator.call,
    ) -> None:
        """`prompt` is the request's, as token ids. For `start`, see `split_prompt`."""
        params = request.params
        self.request = request
        self.grammar = grammar
        # `tokens` has the committed ones, prompt first. It only grows: a draft never enters it.
        self.source, self.tokens = split_prompt(prompt, start)
        self.prompt_len = len(self.tokens)
        self.limit = min(plan.max_seq_len, self.prompt_len + params.max_tokens)  # on `tokens`
        self.generates = params.max_tokens > 0  # or else it only reads its prompt
        self.chain = plan.options.chain if params.chain is None else params.chain
        tree = plan.options.tree if params.tree is None else params.tree
        self.tree = 0 if plan.why_no_trees else tree  # None leaves the shape to `chain: auto`
        self.may_branch = self.tree != 0
        self._stop_ids = {
            *params.stop_token_ids,
            *(() if params.ignore_eos else plan.target.stop_ids),
        }
        self.sampling = make_sampling(request, self.prompt_len, self._stop_ids)
        self.recorder = StatsRecorder(params.trace)
        self.stats = self.recorder.stats
        self.finished = False

        self.prompt = list(prompt)
        self._text = text
        self._unread: list[int] = []  # tokens that `_text` has yet to get
        self._deliver = deliver
        self._postpone = postpone
        self._error: Error | None = None
        self._logprobs: list[Logprob] = []
        self._prompt_logprobs: list[Logprob] = []  # by row, so from the second token on
        self._pieces: list[str] = []  # the text of each delta so far
        self._delivered = 0  # output tokens in those deltas
        self._inherited = 0  # those of them that another driver delivered
        if request.progress:
            self._replay(list(request.progress.tokens))

    @property
    def output(self) -> list[int]:
        """The tokens generated so far."""
        return self.tokens[self.prompt_len :]

    @property
    def room_for_drafts(self) -> int:
        """The most drafts that a round could use, since it adds a token of the target's own."""
        return self.limit - len(self.tokens) - 1

    @property
    def rows_to_read(self) -> int:
        """The committed tokens that the target must read before the request can go on or end.

        Only sampling needs the last one's row. A step cannot be empty, so a lone token is read.
        """
        return len(self.tokens) if self.generates else max(1, len(self.tokens) - 1)

    @property
    def unscored_rows(self) -> range:
        """The prompt's rows whose logits are still wanted. Row r scores token r + 1."""
        if self.request.params.prompt_logprobs is None:
            return range(0)
        return range(len(self._prompt_logprobs), self.prompt_len - 1)

    def take_prompt_rows(self, work: Work, outcome: Outcome) -> FinishReason | None:
        """Keep a step's scores of the prompt. Returns why to stop, if reading it was all to do."""
        self._prompt_logprobs += outcome.prompt_logprobs
        if self.generates or work.end < self.rows_to_read:
            return None
        self.recorder.note_arrival(0)
        return "length"

    def emit(self, outcome: Outcome, accepted: int, is_round: bool) -> FinishReason | None:
        """Append the accepted drafts and the target's next token. Returns why to stop, if at all.

        Only a round counts towards the acceptance statistics; the plain end of a prefill does not.
        """
        self.recorder.note_arrival(accepted + 1)
        position = len(self.tokens)
        reason = self._append_until_stop(outcome, accepted + 1)
        if is_round:
            self.recorder.count_round(outcome, accepted, position, len(self.tokens) - position)
        return reason

    def report(self) -> None:
        """Detokenize what is new, and deliver it if the request streams. No step waits for that."""
        self._postpone(self._report_now)

    def finish(self, reason: FinishReason, error: Error | None = None) -> None:
        """Deliver the last delta, which carries the result."""
        self.finished = True
        output = self.output
        self.recorder.finish(len(output) - self._inherited)
        delta = self._delta(final=True)
        if error := error or self._error:
            pieces = delta.text, delta.token_ids, delta.logprobs
            delta = FailedDelta(*pieces, prompt_logprobs=delta.prompt_logprobs, error=error)
        delta.finish_reason = reason
        delta.result = Result(
            finish_reason=reason,
            text="".join(self._pieces),
            token_ids=output,
            prompt_token_ids=self.prompt,
            seed=self.sampling.seed,
            logprobs=None if self.sampling.logprobs is None else self._logprobs,
            error=str(error) if error else None,
            stats=self.stats,
            trace=self.recorder.trace,
            prompt_logprobs=self._scored_prompt(),
        )
        self._deliver(delta)

    def _replay(self, tokens: list[int]) -> None:
        """Go through the output of another driver, which the client has, up to where that stopped.

        The request then resumes as a preempted one does, with a prefill of all its tokens.
        """
        fits = self.prompt_len + len(tokens) + self.generates <= self.limit
        if not fits or self._append_until_stop(Outcome([], tokens), len(tokens)):
            raise self._error or RequestError(
                f"the request cannot go on after {len(tokens)} tokens: its replica was lost, and "
                "the one that took over has a lower max_seq_len or other weights"
            )
        if tokens:
            self._delta(final=False)
        self._inherited = len(tokens)

    def _append_until_stop(self, outcome: Outcome, count: int) -> FinishReason | None:
        """Take `count` of the target's tokens one at a time, up to one that ends the request."""
        for depth, token in enumerate(outcome.tokens[:count]):
            self.tokens.append(token)
            if outcome.logprobs:
                self._logprobs.append(outcome.logprobs[depth])
            may_stop = len(self.tokens) >= self.sampling.banned_until
            if token in self._stop_ids or self._completes_stop_string(token, may_stop):
                return "stop"
            if self.grammar and self.grammar.push(token):
                return "stop"
            if len(self.tokens) == self.limit:
                return "length"
        self._error = self.grammar.prepare() if self.grammar else None
        return "error" if self._error else None

    def _completes_stop_string(self, token: int, may_stop: bool) -> bool:
        """Add a token to the text. Without stop strings nothing depends on that, so it can wait."""
        if self.request.params.stop:
            return self._text.push(token, may_stop)
        self._unread.append(token)
        return False

    def _detokenize(self) -> None:
        for token in self._unread:
            self._text.push(token, may_stop=True)
        self._unread.clear()

    def _report_now(self) -> None:
        self._detokenize()
        is_due = len(self.tokens) - self.prompt_len - self._delivered >= self.request.stride
        if self.request.streams and is_due and not self.finished:  # it may have been cancelled
            self._deliver(self._delta(final=False))

    def _delta(self, final: bool) -> Delta:
        """The text, tokens and log-probabilities since the last delta."""
        self._detokenize()
        first = self._delivered
        self._delivered = len(self.tokens) - self.prompt_len
        scores = None if self._pieces else self._scored_prompt()  # in the first delta alone
        self._pieces.append(self._text.take(final))
        has_logprobs = self.sampling.logprobs is not None
        logprobs = self._logprobs[first - self._inherited :] if has_logprobs else None
        token_ids = self.tokens[self.prompt_len + first :]
        return Delta(self._pieces[-1], token_ids, logprobs, prompt_logprobs=scores)

    def _scored_prompt(self) -> list[Logprob | None] | None:
        """The result's `prompt_logprobs`: None unless they were asked for and are complete."""
        if self.request.params.prompt_logprobs is None or self.unscored_rows:
            return None
        return [None, *self._prompt_logprobs]
