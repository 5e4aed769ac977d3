"""The labels by which statements in many languages mark a row as a total or a balance."""

# Read alike by Python and polars. A word ends where its letters do, so "Totally" is no label.
SUMS = (
    r"(?:sub|sous|grand|zwischen|gesamt|end|monats|tages|del|tussen|eind|slut)?"
    r"(?:totals?|totale|totali|totales|totais|totaux|totaal|totalt|sum|summe|summen|summa|suma|soma|somme|somma)"
    r"|gesamt(?:betrag)?|insgesamt|übertrag|i alt|razem|celkem|spolu|ukupno|skupaj|összesen|yhteensä|toplam|jumlah"
    r"|итого|всего|разом|σύνολο"
)
TOTALS = rf"{SUMS}|balance|\w*saldo|solde|kontostand|carried forward"
_WORD = r"(?i)(?:^|[\W\d_])(?:{})(?:$|[\W\d_])|[合小总總][计計]|합계|소계"
SAYS_SUM, SAYS_TOTAL = _WORD.format(SUMS), _WORD.format(TOTALS)
BALANCES = (
    r"(?:open(?:ing)?|clos(?:e|ing)|beginning|ending|start(?:ing)?|previous|available|ledger|account) balance"
    r"|balance (?:forward|[bc]/?[fd])|(?:balance )?(?:brought|carried) (?:forward|down)|s a l d o|kontostand"
    r"|(?:anfangs|end|eröffnungs|schluss|begin|eind|alg|lõpp|alku|loppu|start|slut)saldo"
    r"|(?:alter|neuer) (?:kontostand|saldo)|(?:ancien|nouveau) solde|(?:ingående|utgående|inngående) (?:saldo|balans)"
    r"|sald[oe] (?:anterior|inicial|final|iniziale|finale|initial|précédent|do dia|vortrag|początkowe|końcowe)"
    r"|(?:sākuma|beigu) atlikums|likutis (?:pradžiai|pabaigai)"
)
BEGINS_AS_BALANCE = rf"(?i)\A\W*(?:{BALANCES})\b"
IS_BALANCE = rf"{BEGINS_AS_BALANCE}(?:[\W0-9]*| (?:as (?:of|at|on)|on|at) .*[0-9])\z"  # with at most a date
IS_TOTAL = rf"(?i)\A\W*(?:grand |net )?(?:{TOTALS})\W*\z"
