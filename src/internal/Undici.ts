import type * as Undici from "undici"

/**
 * Imports undici without changing the program's global `fetch`. The first copy of undici to load installs its agent as
 * the global dispatcher, and Node loads its own copy on the first access to a class such as `Headers`.
 */
export const loadUndici = (): Promise<typeof Undici.default> => {
  Reflect.get(globalThis, "Headers")
  // In a bundle with code splitting, a dynamically imported CommonJS module has only its default export.
  return import("undici").then((module) => module.default)
}

/** Imports only undici's `Pool`, which needs a fifth of its modules. Until `loadUndici`, it sends only with `dispatch`. */
export const loadPool = async (): Promise<typeof Undici.Pool> => (await import("undici/lib/dispatcher/pool.js")).default
