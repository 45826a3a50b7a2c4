export { layer } from "../Sql.ts"
