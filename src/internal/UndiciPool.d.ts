/** undici declares types only for its index. */
declare module "undici/lib/dispatcher/pool.js" {
  export { Pool as default } from "undici"
}
