"""What the headers and cells of statements commonly say. Headers are matched as `words` gives them."""

import re
import unicodedata

import polars as pl

from lab.feeds.terms import Sign
from lab.feeds.words import BALANCES, MARK_PAIRS, TOTALS


def words(*headers: object) -> str:
    """In lower case, without accents or punctuation."""
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", " ".join(header for header in headers if isinstance(header, str)))
    plain = "".join(c for c in unicodedata.normalize("NFKD", text.casefold()) if not "\u0300" <= c <= "\u036f")
    return " ".join(re.findall(r"[^\W_]+", unicodedata.normalize("NFC", plain)))


def _any(whole: str, within: str = "") -> re.Pattern[str]:
    """Whole words, and parts that count inside longer ones too."""
    return re.compile("|".join([rf"\b(?:{'|'.join(whole.split())})\b", *within.split()]))


IDENTIFIER = re.compile(
    r"(^|_)(id|uuid|key|no|nr|number|ref|reference|code|zip|postcode|phone|account|iban|blz)$|nummer$"
)
DATE = _any(
    "dates? day data dato fecha time timestamp ts created updated posted at when tarih pvm", "datum tag$ paiva 日 дата"
)
AMOUNT = _any(
    "amounts? amt total net gross sum summa suma cost value valor valore importe? importo monto montant montante "
    "umsatz tutar iznos payment spend",
    "betrag bedrag belopp beløp beløb kwota castka ciastka osszeg maara сумма сума 金額 金额 금액 ποσο",
)
PLAIN_AMOUNT = _any(
    "amounts? amt importe? importo monto montant umsatz", "betrag bedrag belopp beløp beløb kwota castka"
)
NET = _any("net netto total")
FEE = _any(
    "fees? commissions? frais comision commissioni poplatek prowizja avgift gebyr комиссия", "gebuhr 手数料 手续费"
)
# Beside the amount of a statement: in another currency, a part of it, or no money at all.
OTHER_NUMBER = _any(
    r"foreign local fx rate rates price unit qty quantity tax vat gst mwst btw fees? commission limit percent "
    r"pct \w*kurs intl shipping insurance",
    "origin oorspr fremd urspr puvodni koers gebuhr exchange",
)
BALANCE = _any(
    "balance bal solde running egyenleg bakiye stanje", "saldo kontostand zustatek zostatok остаток 残高 余额 잔액"
)
COUNTER = _any("no nr n row line index seq sl sr sno lp pos item")
DEBIT = _any(
    r"debits? debet debito\w* dr out outflow withdraw\w* spent soll af debe cargos? dare uscite addebiti ut ud uttag "
    r"charges? expenses? saidas? terheles borc obciazeni\w*",
    "belastung ausgang ausgehend ausgabe lastschrift расход 出金 支出 支払 引出 借 출금",
)
CREDIT = _any(
    r"credits? kredit credito\w* cr in inflow deposits? received receipts? haben bij haber abonos? avere entrate "
    r"accrediti inn ind insattning income entradas? jovairas alacak uznani\w* lodgements?",
    "gutschrift eingang eingehend einnahme приход 入金 收入 預り 預入 存入 贷 입금",
)
PAYMENTS = _any("payments?")  # money out beside "Receipts", and money in beside "Charges"
KIND = _any("type kind typ art", "umsatzart buchungsart")
SIDE = _any("side sign direction dc cd drcr crdr indicator sens richtung smer kierunek signo segno")
NO_SIDE = _any(  # headers of columns whose two short values are no sign marks
    "id key ref reference name payee supplier account category class code currency dept department group "
    "centre center grade region team unit card country"
)

# For cells, so these are searched by polars.
PENDING = (
    r"(?i)\A(?:umsatz )?(?:pending|authori[sz]ed|uncleared|processing|reserved|reserverat|reserveret|reservert"
    r"|vorgemerkt|offen|en attente|en cours|pendiente|pendente|in behandeling|in attesa|oczekuj\w*)\z"
)
BOOKED = r"(?i)\A(?:umsatz )?(?:ok|booked|posted|cleared|completed?|settled|gebucht|geboekt|bokført|bokförd)\z"
VOID = r"(?i)\A(?:declined|failed|denied|reverted|cancell?ed|void(?:ed)?|rejected|expired|storniert|abgelehnt)\z"
PENDING_HEADING = r"(?i)\A\W*(?:pending|uncleared|unposted|vorgemerkte|nicht gebuchte)\b"
BOOKED_HEADING = r"(?i)\A\W*(?:posted|booked|cleared|gebuchte)\b"
_TURNOVERS = "käive|apgrozījums|apyvarta"
_AS_OF = r"(?: (?:as of|as at|as on|on|at|au|al|am|vom|per|em))?"
# Each is a whole cell, with at most a date: a payee may well begin with such words.
BALANCE_ROW = rf"(?i)\A\W*(?:(?:{BALANCES}|{_TURNOVERS}){_AS_OF}|(?:balance|sald[oe]){_AS_OF} [0-9])[\W0-9]*\z"
BALANCE_ALONE = r"(?i)\A\W*(?:balance|sald[oe])\W*\z"
TOTAL_ALONE = rf"(?i)\A\W*(?:grand |net )?(?:{TOTALS})(?:\W*| for .*)\z"
GOES_OUT = r"(?i)\b(?:debit|dr|withdrawal|purchase|sale|sent|outgoing|expense|lastschrift|ausgang|belastung)\b|支出|借"
GOES_IN = r"(?i)\b(?:credit|cr|deposit|refund|return|received|incoming|income|gutschrift|eingang)\b|收入|贷"


def sign_of(marks: pl.Series, is_negative: pl.Series) -> Sign | None:
    """The sign that these marks give to their numbers, if they are known ones."""
    found = set(marks.drop_nulls().str.to_lowercase())
    pair = next((pair for pair in MARK_PAIRS if found and found <= {mark.lower() for mark in pair}), None)
    if pair is None:
        return None
    out, into = pair
    if not marks.has_nulls() or len(found) == 2:
        return Sign(negative=[out], positive=[into])
    # One side alone is marked. On a card's statement that is the repayments, and spending counts up.
    if found == {into.lower()} and not is_negative.any():
        return Sign(negative=[into])
    return Sign(negative=[out], positive=[into, ""])
