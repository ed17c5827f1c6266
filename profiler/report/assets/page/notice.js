// The one place where the page says what went wrong.
import { html } from "../common/dom.js";
import { button } from "../common/widgets.js";

export const notice = html("div", { class: "notice", role: "alert" });

/**
 * Runs what a click asked for, and shows its failure.
 * @param {() => Promise<unknown>} action
 */
export async function attempt(action) {
  notice.replaceChildren();
  try {
    await action();
  } catch (error) {
    const message = html("span", {}, /** @type {Error} */ (error).message);
    notice.replaceChildren(
      message,
      button("Dismiss", () => notice.replaceChildren()),
    );
  }
}
