-- For DuckDB, started in the folder above this one.
CREATE VIEW found AS FROM 'observations/totals.parquet';
CREATE VIEW expected AS FROM 'observations/oracle.parquet';
-- The rows that one side has more often than the other. None means that the tables are equal.
SELECT 'found' AS only_in, * FROM (SELECT "account", "total" FROM found EXCEPT ALL SELECT "account", "total" FROM expected)
UNION ALL
SELECT 'expected', * FROM (SELECT "account", "total" FROM expected EXCEPT ALL SELECT "account", "total" FROM found)
ORDER BY ALL;
