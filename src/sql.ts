/** `narrows-mcp/sql`: SQLite, PostgreSQL and MySQL, by URL. */
export * as SqlDirectory from "./directory/SqlDirectory.ts"
export * as Sql from "./store/public/Sql.ts"
export * as SqlAudit from "./guard/audit/SqlSink.ts"
