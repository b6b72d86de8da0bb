"""A help desk's export, built from plain requests: greetings, signatures, footers and quotes."""

import random
from typing import NamedTuple

FOOTER = (
    "This message and any attachments are confidential and intended solely for the addressee. "
    "If you have received it in error, please notify the sender immediately and delete it from "
    "your system. Any unauthorised use, disclosure or copying is strictly prohibited. The company "
    "accepts no liability for any damage caused by a virus transmitted by this email. Registered "
    "in England and Wales, number 04817263."
)
ANSWERS = [
    "Thank you for contacting us. We have received your request, and one of our agents will get "
    "back to you within two working days. You can add details by replying to this message.",
    "We are sorry to hear that you are having trouble. Could you tell us a little more about what "
    "happened, and when? Never send us your password or your full card number.",
]
_NAMES = [f"{a} {b}" for a in ("Ann", "Omar", "Li", "Kate") for b in ("Reed", "Khan", "Meyer")]


class Ticket(NamedTuple):
    body: str
    request: int  # which of the requests it makes


def ticket_export(requests, repeated=0.1, seed=0):
    """Each request once, and a fraction of them again: resent, forwarded, or from someone else."""
    rng = random.Random(seed)
    tickets = [Ticket(_body(text, requests, rng), number) for number, text in enumerate(requests)]
    for body, number in rng.sample(tickets, round(repeated * len(tickets))):
        resent = [body, f"Fwd: {body}", body.replace("\n", "\r\n"), f"[Ticket #48{number}7] {body}"]
        resent.append(next(body.replace(name, "Tom Lund") for name in _NAMES if name in body))
        tickets.append(Ticket(rng.choice(resent), number))
    return tickets


def _body(request, requests, rng):
    name = rng.choice(_NAMES)
    greeting = rng.choice(["", "Hi,\n\n", "Hello team,\n"])
    signature = rng.choice(
        [f"Best regards,\n{name}\nAcme Ltd | +44 20 7946 0958", f"Thanks,\n{name}", f"-- \n{name}"]
    )
    parts = [f"{greeting}{request}", signature]
    if rng.random() < 0.4:
        parts.append(FOOTER)
    if rng.random() < 0.5:
        quoted = f"{rng.choice(ANSWERS)}\n{rng.choice(requests[:20])}"
        day = rng.randint(1, 28)
        header = f"On {day} Mar 2025, at 09:12, Support <help@bank.example> wrote:"
        outlook = f"From: Support\nSent: {day} March 2025\nTo: {name}\nSubject: Your request\n"
        marked = quoted.replace("\n", "\n> ")
        parts.append(rng.choice([f"{header}\n> {marked}", f"{outlook}\n{quoted}"]))
    return "\n\n".join(parts)
