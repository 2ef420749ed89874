// Drives Chromium, and fails on any console error.

import assert from "node:assert/strict";
import { existsSync } from "node:fs";
import { delimiter, join } from "node:path";
import { chromium } from "playwright-core";

/** Reached only by a failing test. */
const TEST_TIMEOUT_MS = 60_000;
const CHROMIUM_FLAGS = [
  "--disable-gpu",
  "--disable-quic",
  "--no-first-run",
  "--disable-background-networking",
  "--disable-component-update",
  "--disable-sync",
];
const VIEWPORTS = { phone: { width: 375, height: 760 }, desktop: { width: 1280, height: 860 } };

function findChromium() {
  const executablePath = process.env.PATH.split(delimiter)
    .map((directory) => join(directory, "chromium"))
    .find(existsSync);
  return (
    process.env.CHROMIUM ??
    executablePath ??
    assert.fail("install chromium, or set CHROMIUM to a browser's path")
  );
}

/** Runs `scenario` with a page and helper functions, and fails on any unexpected error. */
export async function runInBrowser(scenario) {
  const browser = await chromium.launch({ executablePath: findChromium(), args: CHROMIUM_FLAGS });
  const page = await browser.newPage({ viewport: VIEWPORTS.desktop });
  page.setDefaultTimeout(TEST_TIMEOUT_MS);
  const [errors, expectedStatuses] = [[], new Set()];
  page.on("pageerror", (error) => errors.push(error.stack));
  // Chromium reports Content Security Policy violations here too.
  page.on("console", (message) => {
    const status = /^Failed to load resource: .* status of (\d+)/.exec(message.text())?.[1];
    if (message.type() === "error" && !expectedStatuses.has(Number(status)))
      errors.push(`${message.text()} at ${message.location().url}`);
  });
  const getActiveScope = async () =>
    (await page.locator("dialog[open]").count()) > 0
      ? page.locator("dialog[open]").last()
      : page.locator("main");
  const user = {
    page,
    getField: (label) => page.getByLabel(label, { exact: true }).filter({ visible: true }),
    openScreen: (screen) =>
      page
        .getByRole("navigation", { name: "Screens" })
        // A link's name ends with its badge, if it has one.
        .getByRole("link", { name: new RegExp(`^${screen}( ?\\d.*)?$`) })
        .click(),
    clickLink: (name) => page.locator("main").getByRole("link", { name }).first().click(),
    clickButton: async (name) =>
      (await getActiveScope()).getByRole("button", { name, exact: true }).first().click(),
    waitForText: (text) => page.getByText(text).filter({ visible: true }).first().waitFor(),
    waitForHeading: (name) => page.getByRole("heading", { name, exact: true }).first().waitFor(),
    waitForDialogClose: () => page.locator("dialog").first().waitFor({ state: "detached" }),

    /** Allows responses with HTTP `status` while `action` runs. */
    async expectStatus(status, action) {
      expectedStatuses.add(status);
      await action();
      await page.evaluate(() => new Promise(requestAnimationFrame));
      expectedStatuses.delete(status);
    },

    /** Checks the layout in each viewport, and saves screenshots if `SCREENSHOTS` is set. */
    async checkLayout(screen) {
      for (const [size, viewport] of Object.entries(VIEWPORTS)) {
        await page.setViewportSize(viewport);
        assert.deepEqual(await page.evaluate(findLayoutErrors), [], `${screen} on a ${size}`);
        for (const colorScheme of process.env.SCREENSHOTS ? ["dark", "light"] : []) {
          await page.emulateMedia({ colorScheme });
          await page.screenshot({
            path: join(process.env.SCREENSHOTS, `${screen}-${size}-${colorScheme}.png`),
            caret: "initial",
          });
        }
      }
    },
  };
  try {
    await scenario(user);
    assert.deepEqual(errors, []);
  } catch (error) {
    console.error(errors, await page.locator("body").ariaSnapshot());
    throw error;
  } finally {
    await browser.close();
  }
}

/** Evaluated in the browser. */
function findLayoutErrors() {
  const hasAccessibleName = (element) =>
    element.ariaLabel ||
    element.labels?.length > 0 ||
    (element.matches("a, button") && element.textContent);
  return [
    document.documentElement.scrollWidth > innerWidth && "the content is wider than the viewport",
    document.querySelector("img:not(.brand img), body script") && "text was parsed as HTML",
    ...[...document.querySelectorAll("input, select, textarea, button, a")]
      .filter((element) => !hasAccessibleName(element))
      .map((element) => `no label: ${element.outerHTML}`),
  ].filter(Boolean);
}
