import assert from "node:assert/strict";
import { join } from "node:path";

export const PHONE = { viewport: { width: 375, height: 700 }, isMobile: true, deviceScaleFactor: 2 };

/** Saves a picture for people to look at, if `WEFTLINE_SCREENSHOTS` names a folder. */
export async function look(page, name) {
  assert.ok(
    await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth),
    `${name} overflows`,
  );
  const folder = process.env.WEFTLINE_SCREENSHOTS;
  if (folder) await page.screenshot({ path: join(folder, `${name}.png`) });
}

/** Sends a message, and returns the element of the finished reply. */
export async function say(page, text) {
  await page.fill("#prompt", text);
  await page.press("#prompt", "Enter");
  await page.waitForSelector("#send:text('Send')");
  return page.locator(".assistant").last();
}
