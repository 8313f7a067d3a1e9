BEGIN TRANSACTION;
CREATE TABLE paimon_sync_cursors (
	stream_id VARCHAR(16) NOT NULL,
	location TEXT NOT NULL,
	branch TEXT NOT NULL,
	name TEXT NOT NULL,
	table_name TEXT NOT NULL,
	snapshot BIGINT,
	version BIGINT NOT NULL,
	document TEXT NOT NULL,
	PRIMARY KEY (stream_id)
);
INSERT INTO "paimon_sync_cursors" VALUES('08c31df4b2d3a0a2','/lake/shop.db/orders','main','to-clickhouse','shop.orders',2,1799178590787948,'{"n": 2, "text": "\u00e9"}');
INSERT INTO "paimon_sync_cursors" VALUES('3f44454ada39ce53','/lake/shop.db/orders','main','other','shop.orders',NULL,1799178590802097,'{"n": 0}');
CREATE TABLE paimon_sync_history (
	stream_id VARCHAR(16) NOT NULL,
	version BIGINT NOT NULL,
	event TEXT NOT NULL,
	PRIMARY KEY (stream_id, version)
);
INSERT INTO "paimon_sync_history" VALUES('08c31df4b2d3a0a2',1799178590787947,'{"action": "one"}');
INSERT INTO "paimon_sync_history" VALUES('08c31df4b2d3a0a2',1799178590787948,'{"action": "two"}');
COMMIT;
